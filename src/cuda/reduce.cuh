/* The primitives that visit every token of a window: sums, and writing it out. */
#ifndef NT_CUDA_REDUCE_CUH
#define NT_CUDA_REDUCE_CUH

#include "cuda/work.cuh"

NT_INLINE uint64_t nt_measure_chunk(const float *values, int32_t first, uint32_t inside,
                                    nt_measure measure) {
    uint64_t sum = 0;
    if (measure.kind == NT_COUNT) {
        return (uint64_t)__popc(inside);
    }
    /* A warp takes as long as its busiest thread, so one that has many makes all go the unrolled
     * way. */
    if (measure.kind == NT_MASS && __any_sync(__activemask(), __popc(inside) > 3)) {
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            sum += nt_measure_of({NT_MASS, measure.top, measure.factor},
                                 inside >> i & 1U ? values[i] : -INFINITY);
        }
        return sum;
    }
    while (inside) {
        sum += nt_measure_of(measure, nt_key_value(nt_take_key(values, first, &inside)));
    }
    return sum;
}

NT_OUTLINE uint64_t nt_sum(nt_work *work, nt_view view, nt_window window, nt_measure measure) {
    nt_record mine = {0, 0, 0, 0};
    window = nt_weighty_window(window, measure);
    NT_FOR_EACH_CHUNK(first, work, view, window) {
        float values[NT_CHUNK];
        const uint32_t inside = nt_open_chunk(work, view, window, first, values);
        mine.first += nt_measure_chunk(values, first, inside, measure);
    }
    return nt_crew_combine(work, mine, NT_ADD_FIRST).first;
}

/* The first token of the team's `index`-th chunk. */
NT_INLINE int32_t nt_own_chunk(int32_t index) {
    return nt_global_block(index / NT_BLOCK_CHUNKS) * NT_BLOCK + index % NT_BLOCK_CHUNKS * NT_CHUNK;
}

/* As nt_open_chunk, but reads nothing if the chunk's bound is too low. */
NT_INLINE uint32_t nt_open_own_chunk(const nt_work *work, nt_view view, nt_window window,
                                     int32_t index, float *values) {
    const int32_t first = nt_own_chunk(index);
    const uint32_t bound = nt_bounds_of(work, view)[index / NT_BLOCK_CHUNKS >> work->layout.shift];
    return nt_block_reaches(bound, first / NT_BLOCK, window)
               ? nt_open_chunk(work, view, window, first, values)
               : 0;
}

NT_OUTLINE void nt_write_values(nt_work *work, nt_view view, nt_window window,
                                nt_rendering rendering, void *output, int32_t dtype) {
    const float blank = nt_rendered(rendering, -INFINITY);
    NT_TEAM_FOR(index, nt_local_blocks(work) * NT_BLOCK_CHUNKS) {
        float values[NT_CHUNK];
        const uint32_t inside = nt_open_own_chunk(work, view, window, index, values);
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            values[i] = inside >> i & 1U ? nt_rendered(rendering, values[i]) : blank;
        }
        NT_WITH_DTYPE(dtype, nt_store_values, output, work->row.vocab, nt_own_chunk(index), values);
    }
}

NT_OUTLINE void nt_write_mask(nt_work *work, nt_view view, nt_window window, uint32_t *mask) {
    NT_TEAM_FOR(index, nt_local_blocks(work) * NT_BLOCK_CHUNKS) {
        float values[NT_CHUNK];
        const int32_t first = nt_own_chunk(index);
        if (first / NT_BLOCK < nt_block_count(&work->row)) {
            ((uint8_t *)mask)[first / NT_CHUNK] =
                (uint8_t)nt_open_own_chunk(work, view, window, index, values);
        }
    }
}

#endif
