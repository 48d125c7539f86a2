/* The chores that read the summary alone, or open just the most promising block of each warp. */
#ifndef NT_CUDA_LEADERS_CUH
#define NT_CUDA_LEADERS_CUH

#include "cuda/work.cuh"

/* The bounds of the four blocks from `local` on. */
NT_INLINE void nt_load_quad(const nt_work *work, const uint32_t *bounds, int32_t local,
                            uint32_t *quad) {
    const int32_t shift = work->layout.shift;
    const uint4 four = !NT_RARELY(shift)
                           ? *(const uint4 *)&bounds[local]
                           : make_uint4(bounds[local >> shift], bounds[local >> shift],
                                        bounds[(local + 2) >> shift], bounds[(local + 2) >> shift]);
    quad[0] = four.x;
    quad[1] = four.y;
    quad[2] = four.z;
    quad[3] = four.w;
}

/* The least bound with which a block, or any after it, can hold a token of the window. */
NT_INLINE uint32_t nt_bound_to_reach(nt_window window, int32_t block) {
    return (uint32_t)(window.low >> NT_TOKEN_BITS) +
           (block * NT_BLOCK > nt_key_token(window.low) ? 1U : 0U);
}

/* Turns a quad's bounds into its ceilings in the race; 0 for a block that cannot reach the window.
 */
NT_INLINE void nt_quad_ceilings(const nt_race *race, nt_window window, int32_t block,
                                uint32_t *quad) {
    const uint32_t least = nt_bound_to_reach(window, block);
    if (max(max(quad[0], quad[1]), max(quad[2], quad[3])) < least) {
        quad[0] = quad[1] = quad[2] = quad[3] = 0;
        return;
    }
    const nt_words words = nt_noise_words(race->noise, NT_PART_QUAD, block >> 2);
    NT_UNROLL
    for (int32_t i = 0; i < NT_QUAD; i++) {
        const float bound = fminf(nt_order_value(quad[i]), nt_key_value(window.high));
        const float ceiling = nt_score_ceiling(race, bound, nt_luck_ceiling(nt_word_of(words, i)));
        quad[i] = quad[i] >= least ? nt_order(fmaxf(ceiling, -FLT_MAX)) : 0;
    }
}

/* A worker's two blocks with the highest bounds or ceilings, and the highest among its others. It
 * keeps them from the first round of a race to the second. */
typedef struct nt_leaders {
    uint32_t orders[3];
    int32_t blocks[2];
} nt_leaders;

/* By ceiling if there is a race. Of equals, the lowest block leads. */
NT_INLINE nt_leaders nt_rank_blocks(const nt_work *work, int32_t worker, const nt_race *race) {
    const uint32_t *bounds = nt_bounds_of(work, work->orders.view);
    nt_leaders top = {};
    NT_WORKERS_FOR(index, worker, nt_local_blocks(work) / NT_QUAD) {
        const int32_t block = nt_global_block(index * NT_QUAD);
        uint32_t quad[NT_QUAD];
        nt_load_quad(work, bounds, index * NT_QUAD, quad);
        if (race) {
            nt_quad_ceilings(race, work->orders.window, block, quad);
        }
        NT_UNROLL
        for (int32_t i = 0; i < NT_QUAD; i++) {
            const bool leads = quad[i] > top.orders[0];
            top.blocks[1] = leads                     ? top.blocks[0]
                            : quad[i] > top.orders[1] ? block + i
                                                      : top.blocks[1];
            top.blocks[0] = leads ? block + i : top.blocks[0];
            top.orders[2] = max(top.orders[2], min(top.orders[1], quad[i]));
            top.orders[1] = max(top.orders[1], min(top.orders[0], quad[i]));
            top.orders[0] = max(top.orders[0], quad[i]);
        }
    }
    return top;
}

/* Takes the warp's best block from the worker that has it, or gives -1 if all are banned. */
NT_INLINE int32_t nt_take_leader(nt_leaders *top) {
    const uint32_t best = __reduce_max_sync(NT_ALL_LANES, top->orders[0]);
    const int32_t block =
        __reduce_min_sync(NT_ALL_LANES, top->orders[0] == best ? top->blocks[0] : INT32_MAX);
    top->orders[0] = top->blocks[0] == block ? 0 : top->orders[0];
    return best > nt_order(-INFINITY) ? block : -1;
}

/* A warp opens a block with a token a lane. Block -1 has none that is in the row. */
NT_INLINE int32_t nt_lane_token(int32_t worker, int32_t block) {
    return block * NT_BLOCK + (worker & (NT_WARP - 1));
}

template <int DTYPE> NT_INLINE float nt_fetch_logit(const nt_work *work, int32_t token) {
    const nt_row *row = &work->row;
    return (uint32_t)token < (uint32_t)row->vocab ? nt_load_element(row->logits, DTYPE, token)
                                                  : 0.0F;
}

/* The token's key, or 0 if it is not in the orders' window. */
NT_INLINE nt_key nt_key_in_window(const nt_work *work, int32_t token, float logit) {
    if ((uint32_t)token >= (uint32_t)work->row.vocab) {
        return 0;
    }
    const nt_key key =
        nt_make_key(nt_logit_value(&work->row, work->orders.view, token, logit), token);
    return nt_in_window(work->orders.window, key) ? key : 0;
}

/* Each warp opens its best block. `most` is the highest bound that was left unopened. */
template <int DTYPE> NT_INLINE nt_record nt_find_leaders(const nt_work *work, int32_t worker) {
    nt_leaders top = nt_rank_blocks(work, worker, NULL);
    const int32_t token = nt_lane_token(worker, nt_take_leader(&top));
    const nt_key key = nt_key_in_window(work, token, nt_fetch_logit<DTYPE>(work, token));
    return {key, 0, 0, max(top.orders[0], top.orders[1]), 0};
}

/* Queues the leaders that have a chance, and gives the warp one, if there is a warp for each. Else
 * it gives -1 and leaves them all unopened. */
NT_INLINE int32_t nt_deal_leaders(nt_work *work, int32_t worker, nt_leaders *top) {
    NT_UNROLL
    for (int32_t i = 0; i < 2; i++) {
        if (top->orders[i] >= work->orders.to_beat) {
            const uint32_t at = atomicAdd(&work->queued, 1U);
            if (at < NT_WORKER_WARPS) {
                work->groups[at] = (uint32_t)top->blocks[i];
            }
        }
    }
    nt_workers_sync();
    const int32_t queued = (int32_t)work->queued;
    if (queued > NT_WORKER_WARPS) {
        return -1;
    }
    top->orders[0] = top->orders[1] = 0;
    return worker >> 5 < queued ? (int32_t)work->groups[worker >> 5] : -1;
}

/* A round of the race in which each warp opens one block. If the orders have a count, that many
 * entries of the list race instead, one a worker. `most` is the highest ceiling that was left
 * unopened. */
template <int DTYPE>
NT_INLINE nt_record nt_race_leaders(nt_work *work, int32_t worker, nt_leaders *top) {
    const nt_race race = nt_row_race(&work->row, work->orders.draw);
    const int32_t listed = work->orders.count;
    int32_t block = -1;
    if (work->orders.to_beat) {
        block = nt_deal_leaders(work, worker, top);
    } else if (!listed) {
        *top = nt_rank_blocks(work, worker, &race);
        block = nt_take_leader(top);
    }
    nt_record mine = {};
    if (block >= 0 || worker < listed) {
        /* The noise is computed while the logits are on their way. */
        const nt_key entry = listed ? work->list.keys[worker] : 0;
        const int32_t token = listed ? nt_key_token(entry) : nt_lane_token(worker, block);
        const float logit = nt_fetch_logit<DTYPE>(work, token);
        const float noise =
            nt_noise_of_token(race.noise, nt_noise_of_block(race.noise, token >> 5), token);
        const nt_key key = listed ? entry : nt_key_in_window(work, token, logit);
        mine = key ? nt_record_of(nt_enter_with(&race, key, noise)) : mine;
    }
    mine.most = max(max(top->orders[0], top->orders[1]), top->orders[2]);
    return mine;
}

#endif
