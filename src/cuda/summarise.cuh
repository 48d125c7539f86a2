/* The one pass over the row. A warp takes a tile at a time, with four chunks in flight a thread. */
#ifndef NT_CUDA_SUMMARISE_CUH
#define NT_CUDA_SUMMARISE_CUH

#include "cuda/work.cuh"

#define NT_TILE_CHUNKS (NT_TILE / NT_CHUNK / NT_WARP)

/* Above this, the difference of two logits could overflow and still matter to an estimate. */
#define NT_HOTTEST_ESTIMATE 1e6F

/* Lane l holds chunk 32 j + l of the tile in maxima[j]. Four lanes share each block, and trade so
 * that each ends with one whole block: this one. */
NT_INLINE int32_t nt_block_in_tile(void) {
    return nt_lane() % NT_BLOCK_CHUNKS * 8 + nt_lane() / NT_BLOCK_CHUNKS;
}

NT_INLINE float nt_trade_maxima(float of_even, float of_odd, int32_t distance) {
    const bool odd = nt_lane() & distance;
    return nt_max_or_nan(odd ? of_odd : of_even,
                         __shfl_xor_sync(NT_ALL_LANES, odd ? of_even : of_odd, distance));
}

NT_INLINE uint32_t nt_block_bound(const float *maxima) {
    return nt_order(nt_trade_maxima(nt_trade_maxima(maxima[0], maxima[1], 1),
                                    nt_trade_maxima(maxima[2], maxima[3], 1), 2));
}

NT_INLINE void nt_store_bound(uint32_t *bounds, int32_t shift, int32_t local, uint32_t bound) {
    if (shift == 0) {
        bounds[local] = bound;
    } else {
        atomicMax(&bounds[local >> shift], bound);
    }
}

/* The bound of a block whose maximum is NaN or +inf. */
NT_OUTLINE uint32_t nt_repair_bound(nt_work *work, nt_view view, int32_t block) {
    uint32_t found = 0;
    const float bound = nt_inspect_block(&work->row, view, block, &found);
    atomicOr(&work->team_found, found);
    return nt_order(bound);
}

/* The hardware's 2^x, within 2 ulp. It serves logprobs and filters, and decides no token. */
NT_INLINE float nt_quick_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* The chunk's sum relative to its own maximum. */
template <int DTYPE>
NT_INLINE float nt_chunk_sum(const nt_chunk<DTYPE> *chunk, float most, float factor) {
    const float top = fmaxf(most, -FLT_MAX);
    float sum = nt_quick_exp2((nt_chunk_value(chunk, 0) - top) * factor);
    NT_UNROLL
    for (int32_t i = 1; i < NT_CHUNK; i++) {
        sum += nt_quick_exp2((nt_chunk_value(chunk, i) - top) * factor);
    }
    return sum;
}

/* The order of these additions follows token ids alone, so no crew size can change the bits. */
template <int DTYPE>
NT_INLINE void nt_sum_tile(const nt_chunk<DTYPE> *chunks, const float *maxima, uint32_t bound,
                           float factor, nt_tile_sum *result) {
    const float top = nt_order_value(__reduce_max_sync(NT_ALL_LANES, bound));
    float sum = 0.0F;
    NT_UNROLL
    for (int32_t j = 0; j < NT_TILE_CHUNKS; j++) {
        sum = fmaf(nt_chunk_sum(&chunks[j], maxima[j], factor),
                   nt_quick_exp2((maxima[j] - fmaxf(top, -FLT_MAX)) * factor), sum);
    }
    NT_UNROLL
    for (int32_t distance = NT_WARP / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(NT_ALL_LANES, sum, distance);
    }
    if (nt_lane() == 0) {
        *result = {top, sum};
    }
}

template <int DTYPE>
NT_INLINE uint32_t nt_bound_tile(const nt_chunk<DTYPE> *chunks, float *maxima) {
    NT_UNROLL
    for (int32_t j = 0; j < NT_TILE_CHUNKS; j++) {
        maxima[j] = nt_chunk_max(chunks[j]);
    }
    return nt_block_bound(maxima);
}

/* Returns whether any of this thread's bounds needed repair. */
template <int DTYPE> NT_OUTLINE bool nt_stream(nt_work *work, nt_view view, nt_wish wish) {
    const nt_row *row = &work->row;
    const bool masked = nt_is_masked(row, view);
    const int32_t shift = work->layout.shift;
    const float factor =
        wish == NT_WISH_MASS ? NT_LOG2E / row->state.rules.sampling.cut_temperature : NT_LOG2E;
    bool repaired = false;
    NT_NO_UNROLL
    for (int32_t tile = nt_warp(); tile < work->tiles; tile += NT_TEAM_WARPS) {
        const int32_t first_block = nt_global_block(tile * NT_BLOCK);
        const int32_t local = tile * NT_BLOCK + nt_block_in_tile();
        const bool has_word = masked && (first_block + nt_lane()) * NT_BLOCK < row->vocab;
        nt_chunk<DTYPE> chunks[NT_TILE_CHUNKS];
        float maxima[NT_TILE_CHUNKS];
        nt_load_chunks<DTYPE, NT_TILE_CHUNKS>(row->logits, row->vocab,
                                              first_block * NT_BLOCK + nt_lane() * NT_CHUNK,
                                              NT_WARP * NT_CHUNK, chunks);
        const uint32_t word = has_word ? nt_allowed_word(row, view, first_block + nt_lane()) : 0;
        uint32_t bound = 0;
        /* Raw sums come before the mask, and an estimate's after it. */
        NT_NO_UNROLL
        for (bool raw_turn = masked && wish == NT_WISH_RAW;; raw_turn = false) {
            if (masked && !raw_turn) {
                NT_UNROLL
                for (int32_t j = 0; j < NT_TILE_CHUNKS; j++) {
                    const uint32_t its_word =
                        __shfl_sync(NT_ALL_LANES, word, j * 8 + nt_lane() / NT_BLOCK_CHUNKS);
                    nt_chunk_keep(&chunks[j], its_word >> (nt_lane() % NT_BLOCK_CHUNKS * NT_CHUNK));
                }
            }
            bound = nt_bound_tile(chunks, maxima);
            if (wish == NT_WISH_MASS || (wish == NT_WISH_RAW && raw_turn == masked)) {
                nt_sum_tile(chunks, maxima, bound, factor, &nt_tile_sums(work)[tile]);
            }
            if (!raw_turn) {
                break;
            }
            nt_store_bound(nt_summary + work->layout.raw_bounds_at, shift, local, bound);
        }
        if (bound >= nt_order(INFINITY)) {
            bound = nt_repair_bound(work, view, first_block + nt_block_in_tile());
            repaired = true;
        } else if (view & NT_VIEW_INFINITE) {
            bound = nt_order(-INFINITY);
        }
        nt_store_bound(nt_summary, shift, local, bound);
    }
    return repaired;
}

NT_INLINE void nt_raise_bound(const nt_work *work, int32_t token, float bound) {
    const int32_t tile = token / NT_TILE;
    if (token >= 0 && (tile & (nt_crew_teams() - 1)) == nt_crew_team()) {
        const int32_t local =
            (tile >> nt_lowest_bit(nt_crew_teams())) * NT_BLOCK + token / NT_BLOCK % NT_BLOCK;
        atomicMax(&nt_summary[local >> work->layout.shift], nt_order(bound));
    }
}

typedef struct nt_raised {
    int32_t token;
    float bound;
} nt_raised;

NT_OUTLINE nt_raised nt_look_up_raise(const nt_work *work, nt_view view, int32_t place) {
    nt_raised raised = {-1, 0.0F};
    raised.token = nt_raise(&work->row, view, place, &raised.bound);
    return raised;
}

NT_INLINE nt_wish nt_grant(const nt_row *row, nt_view view, nt_wish wish) {
    const bool estimable = !row->touched && !row->linear && !(view & NT_VIEW_INFINITE) &&
                           row->state.rules.sampling.cut_temperature < NT_HOTTEST_ESTIMATE;
    return wish == NT_WISH_MASS && !estimable ? NT_WISH_NOTHING : wish;
}

NT_OUTLINE void nt_read_row(nt_work *work, nt_view view, nt_wish wish) {
    const nt_row *row = &work->row;
    wish = nt_grant(row, view, wish);
    if (work->layout.shift > 0) {
        NT_TEAM_FOR(i, work->layout.tile_sums_at) {
            nt_summary[i] = 0;
        }
        nt_team_sync();
    }
    /* The last warps stream the fewest tiles, so they look up the first raised tokens meanwhile. */
    const int32_t places = nt_raise_count(row, view);
    int32_t place = NT_TEAM_SIZE - 1 - nt_team_rank();
    nt_raised raised = {-1, 0.0F};
    if (place < places) {
        raised = nt_look_up_raise(work, view, place);
    }
    const bool repaired = nt_team_any(NT_WITH_DTYPE(row->dtype, nt_stream, work, view, wish));
    if (nt_warp() == 0) {
        const uint32_t found = work->team_found;
        __syncwarp();
        if (nt_lane() == 0) {
            work->team_found = 0;
            work->found_by[nt_crew_team()] = found;
            work->clean = !repaired && !(view & NT_VIEW_INFINITE);
            work->summed = wish;
            work->raw_view_at =
                wish == NT_WISH_RAW && nt_is_masked(row, view) ? work->layout.raw_bounds_at : 0;
        }
        if (nt_lane() < nt_crew_teams() && nt_lane() != nt_crew_team()) {
            *(uint32_t *)nt_in_team(&work->found_by[nt_crew_team()], nt_lane()) = found;
        }
    }
    nt_raise_bound(work, raised.token, raised.bound);
    for (place += NT_TEAM_SIZE; place < places; place += NT_TEAM_SIZE) {
        raised = nt_look_up_raise(work, view, place);
        nt_raise_bound(work, raised.token, raised.bound);
    }
    nt_team_sync();
}

NT_INLINE void nt_summarise(nt_work *work, nt_view view, nt_wish wish) {
    nt_read_row(work, view, wish);
}

NT_INLINE uint32_t nt_found(const nt_work *work) {
    return __reduce_or_sync(NT_ALL_LANES,
                            nt_lane() < nt_crew_teams() ? work->found_by[nt_lane()] : 0);
}

/* Adds up the tile sums, on the scale of `mass`. `most` is the order of the highest tile's top. */
NT_OUTLINE nt_record nt_add_tiles(nt_work *work, nt_measure mass) {
    nt_record mine = {0, 0, 0, 0};
    NT_TEAM_FOR(tile, work->tiles) {
        const nt_tile_sum entry = nt_tile_sums(work)[tile];
        mine.first += nt_round(nt_real_measure(mass, entry.top) * entry.sum);
        mine.most = max(mine.most, nt_order(entry.top));
    }
    return nt_crew_combine(work, mine, NT_ADD_FIRST);
}

/* Every exponent here and in the exact mass is below 64 and rounded a few times, so each term errs
 * by less than 2^-15; rounding masses to integers adds up to a half for each token. */
NT_INLINE bool nt_estimate_mass(nt_work *work, nt_measure mass, nt_range *range) {
    if (work->summed != NT_WISH_MASS) {
        return false;
    }
    const nt_record all = nt_add_tiles(work, mass);
    if (all.most >= nt_order(INFINITY)) {
        return false;
    }
    const uint64_t error = (all.first >> 14) + (uint64_t)work->row.vocab;
    *range = {all.first - error, all.first + error};
    return true;
}

NT_INLINE bool nt_raw_softmax(nt_work *work, nt_softmax *softmax) {
    nt_record mine = {0, 0, 0, 0};
    NT_TEAM_FOR(tile, work->tiles) {
        mine.most = max(mine.most, nt_order(nt_tile_sums(work)[tile].top));
    }
    const uint32_t top = nt_crew_combine(work, mine, NT_MAX_FIRST).most;
    if (top >= nt_order(INFINITY)) {
        return false;
    }
    const nt_measure mass = nt_mass_measure(false, nt_order_value(top), 1.0F);
    *softmax = {mass, 1.0F, (float)nt_add_tiles(work, mass).first};
    return true;
}

#endif
