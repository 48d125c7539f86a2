/* How the short kernel's workers cut and draw. All of them run this code alike. */
#ifndef NT_CUDA_SHORT_DRAW_CUH
#define NT_CUDA_SHORT_DRAW_CUH

#include "backends/cuda/short/blocks.cuh"

/* Raises the orders' window to a floor that `count` of the tops reach, or a few more. */
NT_INLINE void nt_guess_from_tops(nt_work *work, int32_t count) {
    const int32_t spacing = NT_TOPS / (NT_WARP_TRIALS * NT_WORKER_WARPS);
    nt_key floor = 0;
    NT_NO_UNROLL
    for (int32_t i = 0; i < NT_WARP_TRIALS; i++) {
        const nt_key trial = nt_tops(work)[((nt_worker() >> 5) * NT_WARP_TRIALS + i) * spacing];
        int32_t reaching = 0;
        NT_UNROLL
        for (int32_t j = 0; j < NT_LANE_TOPS; j++) {
            reaching += nt_lane_top(work, j) >= trial;
        }
        floor = __reduce_add_sync(NT_ALL_LANES, reaching) >= count ? NT_MAX(floor, trial) : floor;
    }
    if (nt_lane() == 0) { /* the token that has the bound may be the last of its block */
        atomicMax((unsigned long long *)&work->orders.window.low, floor & -(nt_key)NT_BLOCK);
    }
    nt_workers_sync();
}

/* Lists about `count` leading tokens, and gives how many. 0 if they do not fit, or there are none.
 */
NT_INLINE int32_t nt_list_leading(nt_work *work, nt_progress *progress, nt_view view,
                                  int32_t count) {
    nt_guess_from_tops(work, nt_guess_for(&work->row, view, count));
    const int32_t queued = nt_queue_reaching(work, progress, nt_summary, work->orders.window.low);
    NT_NO_UNROLL
    for (int32_t place = nt_worker() >> 5; place < queued; place += NT_WORKER_WARPS) {
        nt_stage_block(work, view, nt_dealt_block(work->queue[place]));
    }
    nt_workers_sync();
    const int32_t staged = nt_share_staged(work, nt_worker(), progress->turn);
    const int32_t listed = staged <= NT_LIST_CAPACITY ? staged : 0;
    progress->turn += NT_SHARE_EXCHANGES;
    nt_sort_list(work, nt_worker(), listed);
    nt_workers_sync();
    return listed;
}

NT_INLINE void nt_find_ceilings(const nt_work *work, int32_t blocks, nt_window window) {
    const nt_race race = nt_row_race(&work->row, NT_DRAW_PLAIN);
    NT_WORKERS_FOR(index, nt_worker(), blocks / NT_QUAD) {
        uint4 quad = ((const uint4 *)nt_summary)[index];
        nt_quad_ceilings(&race, window, nt_dealt_block(index * NT_QUAD), &quad.x);
        ((uint4 *)(nt_summary + blocks))[index] = quad;
    }
    nt_workers_sync();
}

/* Takes the warp's best block, or -1. *unopened is the worker's highest ceiling after that. */
NT_INLINE int32_t nt_take_likeliest(int32_t blocks, uint32_t *unopened) {
    uint32_t *ceilings = nt_summary + blocks;
    uint32_t best = 0;
    int32_t best_at = 0;
    NT_WORKERS_FOR(local, nt_first_local(nt_worker()), blocks) {
        const uint32_t ceiling = ceilings[local];
        *unopened = max(*unopened, min(best, ceiling));
        best_at = ceiling > best ? local : best_at;
        best = max(best, ceiling);
    }
    const uint32_t highest = __reduce_max_sync(NT_ALL_LANES, best);
    const int32_t taken = __reduce_max_sync(NT_ALL_LANES, best && best == highest ? best_at : -1);
    if (best && best_at == taken) {
        ceilings[taken] = 0;
    } else {
        *unopened = best;
    }
    return taken;
}

/* The winner in the window, or 0. First each warp opens its best block. Then, if any others still
 * have a chance, those are dealt out. */
NT_INLINE nt_key nt_race_dealt_blocks(nt_work *work, nt_progress *progress, nt_view view,
                                      nt_window window) {
    nt_orders orders = {};
    orders.window = window;
    nt_record leader = {};
    nt_record mine = {};
    uint32_t unopened = 0;
    nt_find_ceilings(work, progress->blocks, window);
    int32_t local = nt_take_likeliest(progress->blocks, &unopened);
    NT_NO_UNROLL
    for (int32_t queued = 0;; unopened = 0) {
        for (int32_t place = nt_worker() >> 5; local >= 0;) {
            nt_enter_block(work, &orders, view, NT_DRAW_PLAIN,
                           nt_lane_token(nt_worker(), nt_dealt_block(local)), &mine);
            place += NT_WORKER_WARPS;
            local = place < queued ? work->queue[place] : -1;
        }
        mine.most = unopened;
        leader = nt_combine_workers(work, progress->turn++, mine, NT_BEST_ENTRANT);
        orders.to_beat = nt_order_to_beat(leader);
        if (leader.most < orders.to_beat) {
            return leader.second;
        }
        queued = nt_queue_reaching(work, progress, nt_summary + progress->blocks,
                                   nt_order_key(orders.to_beat, NT_LAST_TOKEN));
        local = nt_worker() >> 5 < queued ? work->queue[nt_worker() >> 5] : -1;
    }
}

/* Adds a chunk to the sums of nt_weigh_dealt_blocks. Its values outside the window are -inf, and
 * only if it `reaches` the key may any rank before that. */
template <bool EXACT>
NT_INLINE void nt_weigh_opened(const nt_opened *chunk, nt_measure mass, nt_key key, bool reaches,
                               nt_record *mine) {
    float shares[NT_CHUNK];
    float sum = 0.0F;
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        shares[i] = nt_quick_exp2(nt_log2_ratio(mass, chunk->values[i]));
        sum += shares[i];
        mine->first += EXACT ? nt_measure_of(mass, chunk->values[i]) : 0;
    }
    mine->first += EXACT ? 0 : nt_round(sum * NT_UNIT_MASS);
    if (reaches) {
        const uint32_t earlier = nt_values_reaching(chunk->values, chunk->first, key + 1);
        sum = 0.0F;
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            sum += earlier >> i & 1U ? shares[i] : 0.0F;
        }
        mine->second += EXACT ? nt_bit_count(earlier) : nt_round(sum * NT_UNIT_MASS);
    }
}

/* For a row without edits. The tokens that it bans are -inf. */
template <int DTYPE>
NT_INLINE void nt_load_plain_chunk(const void *logits, int32_t first, uint32_t allowed,
                                   float *values) {
    nt_chunk<DTYPE> chunk =
        nt_load_aligned_chunk<DTYPE>(nt_chunk_address<DTYPE>(logits, first), false);
    if (allowed != UINT32_MAX) {
        nt_chunk_keep(&chunk, allowed >> first % NT_BLOCK);
    }
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        values[i] = nt_chunk_value(&chunk, i);
    }
}

/* Its values outside the window are -inf. */
NT_OUTLINE nt_opened nt_open_any_chunk(nt_view view, nt_window window, int32_t first) {
    nt_opened chunk;
    chunk.first = first;
    chunk.inside = nt_open_chunk(nt_shared_work, view, window, first, chunk.values);
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        chunk.values[i] = chunk.inside >> i & 1U ? chunk.values[i] : -INFINITY;
    }
    return chunk;
}

/* Gives the window's mass, and as `second` how many of its tokens rank before `key`. Unless it is
 * EXACT, it estimates that mass and theirs. Blocks that cannot reach `low` are left out. This takes
 * an exchange. */
template <bool EXACT>
NT_OUTLINE nt_record nt_weigh_dealt_blocks(nt_progress progress, nt_view view, nt_window window,
                                           nt_measure mass, nt_key key, nt_key low) {
    nt_work *work = nt_shared_work;
    const nt_row *row = &work->row;
    const void *logits = row->logits;
    const int32_t dtype = row->dtype;
    const bool is_masked = row->mask;
    const bool is_plain = !row->touched && window.low == nt_live_window(row).low &&
                          nt_has_whole_chunks(logits, row->vocab);
    const int32_t plain_end = is_plain ? row->vocab : 0;
    const int32_t step = NT_WORKERS * NT_CHUNK * nt_cluster_size();
    const int32_t start = nt_worker() / NT_BLOCK_CHUNKS;
    nt_record mine = {};
    nt_opened chunk;
    nt_workers_sync(); /* see nt_combine_workers */
    mass.kind = NT_MASS;
    chunk.first = nt_dealt_block(start) * NT_BLOCK + nt_worker() % NT_BLOCK_CHUNKS * NT_CHUNK;
    NT_NO_UNROLL
    for (int32_t local = start; chunk.first < row->vocab;
         local += NT_WORKERS / NT_BLOCK_CHUNKS, chunk.first += step) {
        const nt_key best = nt_block_key(nt_summary[local], chunk.first);
        if (best < low) {
            continue;
        }
        if (chunk.first < plain_end) {
            const uint32_t allowed =
                is_masked ? nt_allowed_word(row, view, nt_block_of(chunk.first)) : UINT32_MAX;
            NT_WITH_DTYPE(dtype, nt_load_plain_chunk, logits, chunk.first, allowed, chunk.values);
        } else {
            chunk = nt_open_any_chunk(view, window, chunk.first);
        }
        nt_weigh_opened<EXACT>(&chunk, mass, key, best > key, &mine);
    }
    return nt_combine_workers(work, progress.turn, mine, NT_ADD_BOTH);
}

/* What the workers hand to the group. */
typedef struct nt_outcome {
    nt_key chosen; /* 0 if the row is left undecided */
    nt_record
        sums; /* for a logprob, unless the kept set is listed: its mass, and the rank less 1 */
} nt_outcome;

NT_INLINE nt_window nt_after_min_p(const nt_row *row, nt_key first) {
    const nt_window live = nt_live_window(row);
    return nt_plan_has(row->state.rules.sampling.cuts, NT_MIN_P)
               ? nt_min_p_window(row, live, nt_key_value(first))
               : live;
}

/* A draw without top-k. Top-p is checked after the race, as nt_draw_in_nucleus explains, and the
 * row is left undecided if the estimates cannot tell. */
NT_INLINE nt_outcome nt_draw_unlisted(nt_work *work, nt_progress *progress, nt_view view,
                                      nt_key first, bool reports) {
    const nt_row *row = &work->row;
    const nt_sampling *sampling = &row->state.rules.sampling;
    const nt_window kept = nt_after_min_p(row, first);
    nt_window window = kept;
    NT_NO_UNROLL
    for (uint64_t total = 0;; progress->turn++) {
        const nt_key winner = nt_race_dealt_blocks(work, progress, view, window);
        if (!winner || (reports ? false : sampling->top_p >= 1.0F || winner == first)) {
            return {winner, {}};
        }
        if (reports) {
            const nt_measure mass =
                nt_mass_measure(false, nt_key_value(first), sampling->temperature);
            return {winner,
                    nt_weigh_dealt_blocks<true>(*progress, view, kept, mass, winner, kept.low)};
        }
        const nt_window weighed =
            NT_PLAN_STEP(sampling->cuts) == NT_TOP_P ? nt_live_window(row) : kept;
        const nt_measure mass =
            nt_mass_measure(false, nt_key_value(first), sampling->cut_temperature);
        const nt_record sums = nt_weigh_dealt_blocks<false>(*progress, view, weighed, mass, winner,
                                                            total ? winner : weighed.low);
        total = total ? total : sums.first;
        const uint64_t error = nt_error_of_estimate(row, total);
        if (nt_top_p_keeps(sampling->top_p, sums.second - NT_MIN(error, sums.second),
                           total + error)) {
            return {nt_top_p_keeps(sampling->top_p, sums.second + error, total - error) ? winner
                                                                                        : 0,
                    {}};
        }
        window = nt_window_before(window, winner);
    }
}

/* A draw among the listed tokens, under top-k. Its outcome is left in the work, by warps. */
NT_INLINE void nt_draw_listed(nt_work *work, nt_progress progress, nt_view view, int32_t listed) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    if (NT_RARELY(NT_PLAN_STEP(sampling->cuts) == NT_TOP_P)) { /* it cuts the whole row's mass */
        const nt_key first = work->list.keys[0];
        const nt_measure mass =
            nt_mass_measure(false, nt_key_value(first), sampling->cut_temperature);
        const nt_window live = nt_live_window(&work->row);
        const uint64_t total =
            nt_weigh_dealt_blocks<false>(progress, view, live, mass, first, live.low).first;
        const uint64_t error = nt_error_of_estimate(&work->row, total);
        if (nt_worker() == 0) {
            work->orders.total = {total - error, total + error};
        }
        nt_workers_sync();
    }
    nt_hand_in_short_race(work, listed);
}

#endif
