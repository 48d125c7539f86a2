/* The one pass over the row: the maximum of each block. */
#ifndef NT_CPU_SUMMARISE_H
#define NT_CPU_SUMMARISE_H

#include "cpu/work.h"

/* The slow way, for a block that is cut short or may hold a NaN or +inf. */
NT_INLINE void nt_bound_slowly(nt_work *work, nt_view view, int32_t block) {
    *nt_value_at(work->bounds, block) = nt_inspect_block(&work->row, view, block, &work->found);
}

/* Bounds NT_LANES whole blocks. A maximum can lose a NaN, so a sum of the same values looks for
 * them. It is below +inf unless it met one, or +inf, or overflowed, and then the slow way is right
 * too. */
NT_INLINE bool nt_bound_blocks(const void *logits, const uint32_t *words, int32_t first,
                               float *bounds, int32_t dtype) {
    nt_vec maxima[NT_LANES];
    nt_vec sum = nt_vec_splat(-0.0F); /* which the compiler knows to change nothing */
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANES; i++) {
        nt_lanes lanes;
        nt_lanes_load(&lanes, logits, (int64_t)(first + i) * NT_BLOCK, dtype);
        if (words) {
            nt_lanes_keep(&lanes, words[first + i]);
        }
        nt_vec block_sum = lanes.vectors[0];
        NT_UNROLL
        for (int32_t j = 1; j < NT_BLOCK_VECS; j++) {
            block_sum += lanes.vectors[j];
        }
        sum += block_sum;
        maxima[i] = nt_lanes_fold(&lanes);
    }
    nt_vec_store(bounds, NEXTOK_F32, first, nt_vec_max_across(maxima));
    return nt_vec_at_least(nt_vec_splat(FLT_MAX), sum) == (1U << NT_LANES) - 1;
}

NT_INLINE bool nt_none_allowed(const uint32_t *words) {
    uint32_t any = words[0];
    if (any) {
        return false;
    }
    for (int32_t i = 0; i < NT_LANES; i++) {
        any |= words[i];
    }
    return !any;
}

/* Bounds the first `blocks` blocks, which are whole and at least NT_LANES. */
NT_INLINE void nt_bound_row(nt_work *work, nt_view view, const uint32_t *words, int32_t blocks,
                            int32_t dtype) {
    const void *logits = work->row.logits;
    float *bounds = (float *)work->bounds;
    for (int32_t next = 0; next < blocks; next += NT_LANES) {
        const int32_t first = NT_MIN(next, blocks - NT_LANES); /* the last round overlaps */
        if (words && nt_none_allowed(words + first)) {
            nt_vec_store(bounds, NEXTOK_F32, first, nt_vec_splat(-INFINITY));
        } else if (!nt_bound_blocks(logits, words, first, bounds, dtype)) {
            work->clean = false;
            for (int32_t block = first; block < first + NT_LANES; block++) {
                nt_bound_slowly(work, view, block);
            }
        }
    }
}

/* A word for each block, made up in work->picked if no one array has them. */
NT_INLINE const uint32_t *nt_allowed_words(nt_work *work, nt_view view) {
    const nt_row *row = &work->row;
    const int32_t blocks = nt_block_count(row);
    if (!row->mask || (!row->allowed && row->mask_words >= blocks)) {
        return row->mask ? row->mask : row->allowed;
    }
    uint32_t *words = (uint32_t *)work->picked;
    const int32_t masked = NT_MIN(row->mask_words, blocks);
    for (int32_t block = 0; block < masked; block++) {
        words[block] = nt_allowed_word(row, view, block);
    }
    memset(words + masked, 0, (size_t)(blocks - masked) * sizeof *words);
    return words;
}

NT_INLINE void nt_raise_bounds(nt_work *work, nt_view view) {
    const int32_t places = nt_raise_count(&work->row, view);
    for (int32_t place = 0; place < places; place++) {
        float raised = 0.0F;
        const int32_t token = nt_raise(&work->row, view, place, &raised);
        if (token >= 0) {
            float *bound = nt_value_at(work->bounds, token / NT_BLOCK);
            *bound = NT_MAX(*bound, raised);
        }
    }
}

NT_OUTLINE void nt_read_row(nt_work *work, nt_view view) {
    const nt_row *row = &work->row;
    const int32_t whole = row->vocab / NT_BLOCK;
    const int32_t quick = whole >= NT_LANES && !(view & NT_VIEW_INFINITE) ? whole : 0;
    work->found = 0;
    work->clean = quick > 0;
    if (nt_is_masked(row, view)) {
        const uint32_t *words = nt_allowed_words(work, view);
        if (!words) {
            __builtin_unreachable();
        }
        NT_WITH_DTYPE(row->dtype, nt_bound_row, work, view, words, quick);
    } else {
        NT_WITH_DTYPE(row->dtype, nt_bound_row, work, view, NULL, quick);
    }
    for (int32_t block = quick; block < nt_block_count(row); block++) {
        nt_bound_slowly(work, view, block);
    }
    /* A ban can hide a NaN or +inf of the last block from `found`, so look at it raw as well. */
    uint32_t raw_found = 0;
    nt_inspect_block(row, NT_VIEW_RAW, whole, &raw_found);
    work->serves_raw = work->clean && !raw_found && !nt_is_masked(row, view);
    nt_raise_bounds(work, view);
}

NT_INLINE void nt_summarise(nt_work *work, nt_view view, nt_wish wish) {
    (void)wish; /* the row stays in cache, so a second pass costs no more than fusing it */
    if (view != NT_VIEW_RAW || !work->serves_raw) {
        nt_read_row(work, view);
    }
}

NT_INLINE uint32_t nt_found(const nt_work *work) {
    return work->found;
}

#endif
