/* The primitives that visit every token of a window: sums, and writing it out. */
#ifndef NT_CPU_REDUCE_H
#define NT_CPU_REDUCE_H

#include "cpu/work.h"

/* `kind` repeats the measure's as a constant, so that the compiler vectorises the core's own code.
 */
NT_INLINE uint64_t nt_sum_blocks(const nt_work *work, nt_view view, nt_window window,
                                 int32_t blocks, nt_measure measure, nt_measure_kind kind) {
    const nt_window weighty = nt_weighty_window(window, measure);
    /* If whatever is outside the window measures 0 anyway, there is nothing to compare. */
    const bool whole = window.high == nt_live_window(&work->row).high &&
                       (weighty.low > window.low || window.low == nt_live_window(&work->row).low);
    uint64_t sums[NT_BLOCK] = {0};
    measure.kind = kind;
    for (int32_t i = 0; i < blocks; i++) {
        nt_lanes lanes;
        if (whole) {
            nt_load_block(work, view, weighty, work->picked[i], &lanes);
        } else {
            nt_lanes_keep(&lanes, nt_open_block(work, view, weighty, work->picked[i], &lanes));
        }
        for (int32_t lane = 0; lane < NT_BLOCK; lane++) {
            sums[lane] += nt_measure_of(measure, lanes.values[lane]);
        }
    }
    uint64_t sum = 0;
    for (int32_t lane = 0; lane < NT_BLOCK; lane++) {
        sum += sums[lane];
    }
    return sum;
}

NT_OUTLINE uint64_t nt_sum(nt_work *work, nt_view view, nt_window window, nt_measure measure) {
    const int32_t blocks = nt_pick_blocks(work, nt_weighty_window(window, measure));
    switch (measure.kind) {
    case NT_MASS:
        return nt_sum_blocks(work, view, window, blocks, measure, NT_MASS);
    case NT_LINEAR_MASS:
        return nt_sum_blocks(work, view, window, blocks, measure, NT_LINEAR_MASS);
    case NT_MOMENT:
        return nt_sum_blocks(work, view, window, blocks, measure, NT_MOMENT);
    default:
        break;
    }
    uint64_t count = 0;
    for (int32_t i = 0; i < blocks; i++) {
        nt_lanes lanes;
        count += (uint64_t)__builtin_popcount(
            nt_open_block(work, view, window, work->picked[i], &lanes));
    }
    return count;
}

NT_INLINE bool nt_estimate_mass(nt_work *work, nt_measure mass, nt_range *range) {
    (void)work;
    (void)mass;
    (void)range;
    return false;
}

NT_INLINE bool nt_raw_softmax(nt_work *work, nt_softmax *softmax) {
    (void)work;
    (void)softmax;
    return false;
}

/* Each case has constants in place of the rendering's choices, so that its loop vectorises. */
NT_INLINE void nt_render_lanes(nt_lanes *lanes, nt_rendering rendering, bool probabilities,
                               nt_measure_kind kind) {
    rendering.probabilities = probabilities;
    rendering.softmax.mass.kind = kind;
    for (int32_t lane = 0; lane < NT_BLOCK; lane++) {
        lanes->values[lane] = nt_rendered(rendering, lanes->values[lane]);
    }
}

NT_INLINE void nt_render_block(const nt_work *work, nt_view view, nt_window window, int32_t block,
                               nt_rendering rendering, nt_lanes *lanes) {
    if (nt_block_key(work, block) < window.low) {
        for (int32_t i = 0; i < NT_BLOCK_VECS; i++) {
            lanes->vectors[i] = nt_vec_splat(nt_rendered(rendering, -INFINITY));
        }
        return;
    }
    nt_lanes_keep(lanes, nt_open_block(work, view, window, block, lanes));
    if (!rendering.probabilities) {
        nt_render_lanes(lanes, rendering, false, NT_COUNT);
    } else if (rendering.softmax.mass.kind == NT_MASS) {
        nt_render_lanes(lanes, rendering, true, NT_MASS);
    } else {
        nt_render_lanes(lanes, rendering, true, NT_LINEAR_MASS);
    }
}

NT_OUTLINE void nt_write_values(nt_work *work, nt_view view, nt_window window,
                                nt_rendering rendering, void *values, int32_t dtype) {
    const int32_t vocab = work->row.vocab;
    for (int32_t first = 0; first < vocab; first += NT_BLOCK) {
        nt_lanes lanes;
        nt_render_block(work, view, window, first / NT_BLOCK, rendering, &lanes);
        if (first + NT_BLOCK <= vocab) {
            NT_WITH_DTYPE(dtype, nt_lanes_store, &lanes, values, first);
            continue;
        }
        for (int32_t token = first; token < vocab; token++) {
            nt_store_element(values, dtype, token, lanes.values[token - first]);
        }
    }
}

NT_OUTLINE void nt_write_mask(nt_work *work, nt_view view, nt_window window, uint32_t *mask) {
    for (int32_t block = 0; block < nt_block_count(&work->row); block++) {
        nt_lanes lanes;
        const bool reaches = nt_block_key(work, block) >= window.low;
        mask[block] = reaches ? nt_open_block(work, view, window, block, &lanes) : 0;
    }
}

#endif
