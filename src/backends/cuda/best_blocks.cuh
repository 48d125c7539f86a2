/* The tasks that read the summary alone, or open just the most promising block of each warp. */
#ifndef NT_CUDA_BEST_BLOCKS_CUH
#define NT_CUDA_BEST_BLOCKS_CUH

#include "primitives/backend.h"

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
        quad[i] = quad[i] >= least ? nt_order(ceiling) : 0;
    }
}

/* A *tag* is a bound or ceiling whose lowest bits are given up to say which of a worker's blocks
 * has it, so that blocks are ranked by plain maxima. */
#define NT_PLACE_MASK 511U
static_assert(NT_CEIL_DIV(NEXTOK_MAX_VOCAB / NT_BLOCK, NT_QUAD *NT_WORKERS) * NT_QUAD <=
                  NT_PLACE_MASK,
              "every block of a worker has a place");

/* At least what was tagged, and 0 if that was 0. */
NT_INLINE uint32_t nt_tagged_order(uint32_t tag) {
    return tag > NT_PLACE_MASK ? tag | NT_PLACE_MASK : 0;
}

/* However few the blocks, this many warps share them: one for each scheduler. */
#define NT_FEWEST_RANKING_WARPS 4

/* The first of the quads that a worker ranks, which are NT_WORKERS apart. Neighbouring quads go to
 * different warps, since real models crowd their likely tokens into the low ids. */
NT_INLINE int32_t nt_first_quad(const nt_work *work, int32_t worker) {
    const int32_t needed = NT_CEIL_DIV(work->tiles, NT_QUAD);
    const int32_t warps = min(max(needed, NT_FEWEST_RANKING_WARPS), NT_WORKER_WARPS);
    return worker >> 5 < warps ? (worker & (NT_WARP - 1)) * warps + (worker >> 5) : NT_WORKERS;
}

NT_INLINE int32_t nt_tagged_block(uint32_t tag, int32_t first_quad) {
    const int32_t place = (int32_t)(tag & NT_PLACE_MASK);
    return nt_global_block((place & -NT_QUAD) * NT_WORKERS + first_quad * NT_QUAD + (place & 3));
}

/* A worker's three highest tags. It keeps them from the first round of a race to the second. */
typedef struct nt_best_blocks {
    uint32_t tags[3];
} nt_best_blocks;

/* By ceiling if there is a race. */
NT_INLINE nt_best_blocks nt_rank_blocks(const nt_work *work, int32_t first_quad,
                                        const nt_race *race) {
    const uint32_t *bounds = nt_bounds_of(work, work->orders.view);
    nt_best_blocks top = {};
    uint32_t place = 0;
    NT_WORKERS_FOR(index, first_quad, nt_local_blocks(work) / NT_QUAD) {
        const int32_t local = index * NT_QUAD;
        uint32_t quad[NT_QUAD];
        nt_load_quad(work, bounds, local, quad);
        if (race) {
            nt_quad_ceilings(race, work->orders.window, nt_global_block(local), quad);
        }
        NT_UNROLL
        for (int32_t i = 0; i < NT_QUAD; i++) {
            const uint32_t tag = (quad[i] & ~NT_PLACE_MASK) | place++;
            top.tags[2] = max(top.tags[2], min(top.tags[1], tag));
            top.tags[1] = max(top.tags[1], min(top.tags[0], tag));
            top.tags[0] = max(top.tags[0], tag);
        }
    }
    return top;
}

/* Takes the warp's best block from the worker that has it, or gives -1 if none has any. */
NT_INLINE int32_t nt_take_best_block(nt_best_blocks *top, int32_t first_quad) {
    const uint32_t best = __reduce_max_sync(NT_ALL_LANES, top->tags[0]);
    const int32_t holder =
        __reduce_min_sync(NT_ALL_LANES, top->tags[0] == best ? first_quad : NT_WORKERS);
    top->tags[0] = first_quad == holder ? 0 : top->tags[0];
    return nt_tagged_order(best) ? nt_tagged_block(best, holder) : -1;
}

NT_INLINE uint32_t nt_highest_unopened(nt_best_blocks top) {
    return nt_tagged_order(max(max(top.tags[0], top.tags[1]), top.tags[2]));
}

/* A warp opens a block with a token a lane. Block -1 has none that is in the row. */
NT_INLINE int32_t nt_lane_token(int32_t worker, int32_t block) {
    return block * NT_BLOCK + (worker & (NT_WARP - 1));
}

NT_INLINE float nt_fetch_logit(const nt_work *work, int32_t token) {
    const nt_row *row = &work->row;
    return (uint32_t)token < (uint32_t)row->vocab ? nt_load_element(row->logits, row->dtype, token)
                                                  : 0.0F;
}

/* The token's key, or 0 if it is not in the window. */
NT_INLINE nt_key nt_key_in_window(const nt_work *work, nt_view view, nt_window window,
                                  int32_t token, float logit) {
    if ((uint32_t)token >= (uint32_t)work->row.vocab) {
        return 0;
    }
    const nt_row *row = &work->row;
    /* One test, with no branch in it, takes most rows past all of nt_logit_value's. */
    const bool raw = !row->mask & !row->allowed & !row->touched & !(view & NT_VIEW_INFINITE);
    const nt_key key = nt_make_key(raw ? nt_plain_value(row, NT_VIEW_RAW, logit)
                                       : nt_logit_value(row, view, token, logit),
                                   token);
    return nt_in_window(window, key) ? key : 0;
}

/* Each warp opens its best block. `most` is the highest bound that was left unopened. */
NT_INLINE nt_record nt_open_best_blocks(const nt_work *work, int32_t worker) {
    const int32_t first_quad = nt_first_quad(work, worker);
    nt_best_blocks top = nt_rank_blocks(work, first_quad, NULL);
    const int32_t token = nt_lane_token(worker, nt_take_best_block(&top, first_quad));
    const nt_key key = nt_key_in_window(work, work->orders.view, work->orders.window, token,
                                        nt_fetch_logit(work, token));
    return {key, 0, 0, nt_highest_unopened(top), 0};
}

/* More contenders than this are opened sooner by a scan, at eight blocks a warp. */
#define NT_MOST_DEALT (6 * NT_WORKER_WARPS)

/* Adds a block to those that are dealt, in `bins`. */
NT_INLINE void nt_deal_block(nt_work *work, uint32_t tag, int32_t first_quad) {
    const uint32_t at = atomicInc(&work->queued, UINT32_MAX);
    if (at < NT_MOST_DEALT) {
        work->bins[at] = (uint32_t)nt_tagged_block(tag, first_quad);
    }
}

/* Deals the blocks that have a chance, and gives their number. If they are too many, it gives 0 and
 * leaves them all unopened. A worker that has three does not know which others have, and deals all.
 */
NT_INLINE int32_t nt_deal_contenders(nt_work *work, int32_t first_quad, nt_best_blocks *top) {
    const uint32_t to_beat = work->orders.to_beat;
    if (nt_tagged_order(top->tags[2]) >= to_beat) {
        uint32_t place = 0;
        NT_WORKERS_FOR(index, first_quad, nt_local_blocks(work) / NT_QUAD) {
            NT_NO_UNROLL
            for (int32_t i = 0; i < NT_QUAD; i++) {
                nt_deal_block(work, place++, first_quad);
            }
        }
    } else {
        NT_UNROLL
        for (int32_t i = 0; i < 2; i++) {
            if (nt_tagged_order(top->tags[i]) >= to_beat) {
                nt_deal_block(work, top->tags[i], first_quad);
            }
        }
    }
    nt_workers_sync();
    const int32_t dealt = (int32_t)work->queued;
    if (dealt > NT_MOST_DEALT) {
        return 0;
    }
    *top = {};
    return dealt;
}

/* nt_noise_of_token for a warp that has a whole block. Four lanes share each call for their own
 * words, so two of them are free to make the block's two, and one call a lane does for all. */
NT_INLINE float nt_noise_of_lane(nt_noise noise, int32_t token) {
    const int32_t block = nt_block_of(token);
    const int32_t lane = token & (NT_BLOCK - 1);
    const nt_noise_part part = lane == 1 ? NT_PART_QUAD : lane == 2 ? NT_PART_BLOCK : NT_PART_LANES;
    const nt_words words = nt_noise_words(noise, part,
                                          lane == 1   ? block >> 2
                                          : lane == 2 ? block
                                                      : token >> 2);
    const uint32_t high = __shfl_sync(NT_ALL_LANES, nt_word_of(words, block), 1);
    const nt_words of_block = {__shfl_sync(NT_ALL_LANES, words.x, 2),
                               __shfl_sync(NT_ALL_LANES, words.y, 2), 0, 0};
    /* Each four lanes take their words from the first and the last of them. */
    const int32_t source = lane & 2 ? lane | 3 : lane & ~3;
    const uint32_t even = __shfl_sync(NT_ALL_LANES, lane & 2 ? words.z : words.x, source);
    const uint32_t odd = __shfl_sync(NT_ALL_LANES, lane & 2 ? words.w : words.y, source);
    return nt_noise_from_word(nt_block_noise_from_words(high, of_block), token,
                              lane & 1 ? odd : even);
}

/* Enters the warp's block, unless none of its tokens can beat the orders' leader. The noise is
 * computed while the logits are on their way. */
NT_INLINE void nt_enter_block(const nt_work *work, const nt_orders *orders, nt_view view,
                              nt_draw draw, int32_t token, nt_record *best) {
    const float logit = nt_fetch_logit(work, token);
    const nt_race race = nt_row_race(&work->row, draw);
    const float noise = nt_noise_of_lane(race.noise, token);
    const nt_key key = nt_key_in_window(work, view, orders->window, token, logit);
    const float ceiling = nt_score_ceiling(&race, nt_key_value(key), -nt_log_chord(noise));
    if (key && nt_order(ceiling) >= orders->to_beat) {
        *best = nt_better(*best, nt_record_of(nt_enter_with(&race, key, noise)));
    }
}

/* A round of the race in which a warp opens a block at a time: in the first its own best, and in
 * the second those that it is dealt. `most` is the highest ceiling that was left unopened. */
NT_INLINE void nt_race_best_blocks(nt_work *work, nt_view view, nt_draw draw, nt_best_blocks *top) {
    const int32_t worker = nt_worker();
    const int32_t first_quad = nt_first_quad(work, worker);
    int32_t dealt = 0;
    int32_t place = worker >> 5;
    int32_t block;
    if (work->orders.to_beat) {
        dealt = nt_deal_contenders(work, first_quad, top);
        block = place < dealt ? (int32_t)work->bins[place] : -1;
    } else {
        const nt_race race = nt_row_race(&work->row, draw);
        *top = nt_rank_blocks(work, first_quad, &race);
        block = nt_take_best_block(top, first_quad);
    }
    nt_record mine = {};
    while (block >= 0) {
        nt_hoist_nothing();
        nt_enter_block(work, &work->orders, view, draw, nt_lane_token(worker, block), &mine);
        place += NT_WORKER_WARPS;
        block = place < dealt ? (int32_t)work->bins[place] : -1;
    }
    mine.most = nt_highest_unopened(*top);
    nt_hand_in(work, nt_worker(), mine, NT_BEST_ENTRANT);
}

#endif
