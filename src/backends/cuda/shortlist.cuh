/* The tasks that list a row's leading tokens: guess a floor, gather what is above it, and sort
 * that. The workers make these exchanges themselves, and a common top-k or top-p draw is one task
 * from end to end, since every hand-over to the group and back costs about half a microsecond. */
#ifndef NT_CUDA_SHORTLIST_CUH
#define NT_CUDA_SHORTLIST_CUH

#include "backends/cuda/scan.cuh"
#include "samplers/min_p.h"
#include "samplers/top_p.h"

/* How many entries of the list a draw in one task looks at. Each lane of a warp cuts a few. */
#define NT_LANE_ENTRIES (NT_ONLY_COMMON_ROWS ? NT_LARGEST_COMMON_K / NT_WARP : 4)
#define NT_SHORTLIST_CAPACITY (NT_LANE_ENTRIES * NT_WARP)

/* How many bins each warp tries as the floor. */
#define NT_WARP_TRIALS 4

/* How many exchanges the workers make to guess, and to share what they gather. They count them only
 * at the end. */
#define NT_GUESS_EXCHANGES 1
#define NT_SHARE_EXCHANGES 2

NT_INLINE void nt_count_exchanges(uint32_t exchanges) {
    if (nt_worker() == 0 && nt_cluster_size() > 1) {
        nt_mail.turn += exchanges;
    }
}

/* Folds the block's bounds into its share of `count` bins, and sends them to the cluster. A bin
 * has a worker for each group, and they divide its bounds. */
NT_INLINE void nt_fold_bounds(nt_work *work, int32_t worker, int32_t count, uint32_t turn) {
    const uint32_t *bounds = nt_bounds_of(work, work->orders.view);
    const int32_t ctas = nt_cluster_size();
    const int32_t cta = worker & (ctas - 1);
    const int32_t share = count >> nt_cluster_log2();
    const int32_t entries = nt_summary_entries(work);
    NT_WORKERS_FOR(item, worker, count) {
        const int32_t bin = item >> nt_cluster_log2();
        uint32_t most = 0;
        NT_NO_UNROLL
        for (int32_t base = bin + cta * share; base < entries; base += 5 * count) {
            NT_UNROLL
            for (int32_t i = 0; i < 5; i++) {
                most = max(most, base + i * count < entries ? bounds[base + i * count] : 0);
            }
        }
        uint32_t *place = &work->bins[nt_cluster_rank() * share + bin];
        if (ctas == 1) {
            *place = most;
            continue;
        }
        NT_UNROLL
        for (int32_t distance = 1; distance < NT_MAX_CLUSTER_SIZE; distance *= 2) {
            most = max(most, __shfl_xor_sync(NT_ALL_LANES, most, distance & (ctas - 1)));
        }
        nt_send_word(turn, place, cta, most);
    }
}

NT_INLINE int32_t nt_count_reaching(uint4 four, uint32_t floor) {
    return (four.x >= floor) + (four.y >= floor) + (four.z >= floor) + (four.w >= floor);
}

/* Tries a few of the bins, and gives the highest that `count` of them reach, or 0. If all reach
 * it, the row is full of ties, and those with low ids are enough. */
NT_INLINE nt_key nt_try_floors(const nt_work *work, int32_t worker, int32_t bins, int32_t count) {
    uint32_t trials[NT_WARP_TRIALS];
    int32_t mine[NT_WARP_TRIALS] = {0};
    NT_UNROLL
    for (int32_t i = 0; i < NT_WARP_TRIALS; i++) {
        const int32_t spacing = bins / (NT_WARP_TRIALS * NT_WORKER_WARPS);
        trials[i] = work->bins[(i * NT_WORKER_WARPS + (worker >> 5)) * spacing];
    }
#pragma unroll 2
    for (int32_t base = 0; base < bins / 4; base += NT_WARP) {
        const uint4 four = ((const uint4 *)work->bins)[base + (worker & (NT_WARP - 1))];
        NT_UNROLL
        for (int32_t i = 0; i < NT_WARP_TRIALS; i++) {
            mine[i] += nt_count_reaching(four, trials[i]);
        }
    }
    uint32_t best = 0;
    int32_t fewest = INT32_MAX;
    NT_UNROLL
    for (int32_t i = 0; i < NT_WARP_TRIALS; i++) {
        const int32_t reaching = __reduce_add_sync(NT_ALL_LANES, mine[i]);
        best = reaching >= count ? max(best, trials[i]) : best;
        fewest = reaching >= count ? min(fewest, reaching) : fewest;
    }
    return nt_order_key(best, fewest == bins ? 2 * count + NT_BLOCK : NT_LAST_TOKEN);
}

/* Raises the low end of the orders' window to a guess for the orders' count of tokens. The warps
 * try so many floors at once that the best is only a few bins too low. */
NT_INLINE void nt_guess(nt_work *work, int32_t worker, int32_t bins) {
    const uint32_t turn = nt_mail.turn;
    nt_fold_bounds(work, worker, bins, turn);
    if (nt_cluster_size() == 1) {
        nt_workers_sync();
    } else {
        if (worker >= NT_WORKERS - NT_WARP) {
            nt_post(turn, {}, (uint32_t)bins * sizeof *work->bins);
        }
        nt_receive(turn);
    }
    const nt_key floor = nt_try_floors(work, worker, bins, work->orders.count);
    if ((worker & (NT_WARP - 1)) == 0) {
        atomicMax((unsigned long long *)&work->orders.window.low, floor);
    }
    nt_workers_sync();
}

/* Gives every block the keys that all have staged in list.before, if they fit. Returns how many. */
NT_INLINE int32_t nt_share_staged(nt_work *work, int32_t worker, uint32_t turn) {
    const int32_t ctas = nt_cluster_size();
    const int32_t lane = worker & (NT_WARP - 1);
    const uint32_t staged = work->staged;
    if (worker < NT_WARP) {
        nt_post(turn, {0, 0, 0, staged, 0}, 0);
    }
    const nt_record *inbox = nt_receive(turn);
    const uint32_t theirs = lane < ctas ? inbox[lane].most : 0;
    const uint32_t count = __reduce_add_sync(NT_ALL_LANES, theirs);
    const uint32_t start = __reduce_add_sync(NT_ALL_LANES, lane < nt_cluster_rank() ? theirs : 0);
    const bool fits = count <= NT_LIST_CAPACITY;
    NT_WORKERS_FOR(item, worker, fits ? (int32_t)staged * ctas : 0) {
        const int32_t i = item >> nt_cluster_log2();
        nt_send_long(turn + 1, &work->gathered[start + i], item & (ctas - 1), work->list.before[i]);
    }
    nt_workers_sync(); /* all have read the inbox */
    if (worker < NT_WARP) {
        nt_post(turn + 1, {}, fits ? count * (uint32_t)sizeof(nt_key) : 0);
    }
    nt_receive(turn + 1);
    return (int32_t)count;
}

/* Sorts the gathered keys into the list. They are distinct, so each one's place is the number above
 * it. Several workers count for one key. */
NT_INLINE void nt_sort_list(nt_work *work, int32_t worker, int32_t count) {
    nt_key *keys = nt_cluster_size() > 1 ? work->gathered : work->list.before;
    if (count + worker < NT_ROUND_UP(count, NT_WARP)) { /* so that they can be read in whole runs */
        keys[count + worker] = 0;
    }
    nt_workers_sync();
    const int32_t split_log2 = count <= NT_WORKERS / 4 ? 2 : count <= NT_WORKERS / 2 ? 1 : 0;
    const int32_t split = 1 << split_log2;
    const int32_t part = worker & (split - 1);
    NT_NO_UNROLL
    for (int32_t base = worker & -NT_WARP; base < count * split; base += NT_WORKERS) {
        const int32_t i = (base + (worker & (NT_WARP - 1))) >> split_log2;
        const nt_key key = keys[NT_MIN(i, count - 1)];
        int32_t above = 0;
        NT_NO_UNROLL
        for (int32_t from = part; 2 * from < count; from += 4 * split) {
            NT_UNROLL
            for (int32_t j = 0; j < 4; j++) {
                const ulonglong2 pair = ((const ulonglong2 *)keys)[from + j * split];
                above += (pair.x > key) + (pair.y > key);
            }
        }
        above += split > 1 ? __shfl_xor_sync(NT_ALL_LANES, above, 1) : 0;
        above += split > 2 ? __shfl_xor_sync(NT_ALL_LANES, above, 2) : 0;
        if (i < count && part == 0) {
            work->list.keys[above] = key;
        }
    }
}

/* Lists the orders' window, and gives the workers and the group its size, or some number above the
 * capacity. The task has made `exchanges` so far. */
NT_INLINE int32_t nt_list_window(nt_work *work, nt_view view, uint32_t exchanges) {
    nt_stage_window(work, view);
    nt_workers_sync();
    const int32_t worker = nt_worker();
    const int32_t count = nt_cluster_size() > 1
                              ? nt_share_staged(work, worker, nt_mail.turn + exchanges)
                              : (int32_t)work->staged;
    nt_sort_list(work, worker, count <= NT_LIST_CAPACITY ? count : 0);
    if (worker == 0) {
        work->listed = count;
    }
    nt_count_exchanges(exchanges + NT_SHARE_EXCHANGES);
    nt_workers_sync();
    return count;
}

/* Whether the last guess left the window whole. */
NT_INLINE bool nt_is_all_listed(const nt_work *work) {
    return work->orders.window.low == nt_live_window(&work->row).low;
}

/* How many of a list's entries a cut leaves. The two differ where top-p has only a range for its
 * total. */
typedef struct nt_survivors {
    int32_t possible;
    int32_t certain;
} nt_survivors;

/* For one warp, whose lanes have the entries' values in order. Sets those that are cut to -inf, and
 * gives the lane's count of those that certainly are not. */
NT_INLINE int32_t nt_cut_short_nucleus(const nt_work *work, float top, float *values) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    const nt_measure mass =
        nt_mass_measure(nt_is_linear(&work->row), top, sampling->cut_temperature);
    uint64_t through[NT_LANE_ENTRIES + 1] = {0};
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        through[i + 1] = through[i] + nt_measure_of(mass, values[i]);
    }
    uint64_t listed = 0;
    const uint64_t before = nt_warp_prefix(through[NT_LANE_ENTRIES], &listed);
    const nt_range total = work->orders.total;
    const uint64_t least = NT_MAX(total.low, listed);
    const uint64_t most = NT_MAX(total.high, listed);
    int32_t certain = 0;
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        values[i] =
            nt_top_p_keeps(sampling->top_p, before + through[i], most) ? values[i] : -INFINITY;
        certain += nt_top_p_keeps(sampling->top_p, before + through[i], least);
    }
    return certain;
}

/* For one warp. What top-p and min-p leave of the list's first `count` entries. */
NT_INLINE nt_survivors nt_cut_short_list(const nt_work *work, int32_t lane, int32_t count) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    const float top = nt_key_value(work->list.keys[0]);
    const int32_t first = lane * NT_LANE_ENTRIES;
    float values[NT_LANE_ENTRIES];
    int32_t certain = NT_LANE_ENTRIES;
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        values[i] = first + i < count ? nt_key_value(work->list.keys[first + i]) : -INFINITY;
    }
    NT_NO_UNROLL
    for (nt_plan plan = sampling->cuts; plan; plan = NT_PLAN_REST(plan)) {
        if (NT_PLAN_STEP(plan) == NT_TOP_P) {
            certain = nt_cut_short_nucleus(work, top, values);
        } else if (NT_PLAN_STEP(plan) == NT_MIN_P) {
            const float lowest =
                nt_key_value(nt_min_p_window(&work->row, nt_live_window(&work->row), top).low);
            NT_UNROLL
            for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
                values[i] = values[i] >= lowest ? values[i] : -INFINITY;
            }
        }
    }
    int32_t kept = 0;
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        kept += values[i] > -INFINITY;
    }
    return {__reduce_add_sync(NT_ALL_LANES, kept),
            __reduce_add_sync(NT_ALL_LANES, min(kept, certain))};
}

NT_INLINE nt_record nt_enter_key(const nt_race *race, nt_key key) {
    const nt_record nobody = {};
    return key ? nt_record_of(nt_enter(
                     race, key, nt_noise_of_block(race->noise, nt_key_token(key) / NT_BLOCK)))
               : nobody;
}

/* A race of the list's first `count` entries, one a worker. */
NT_INLINE nt_record nt_race_list(const nt_work *work, int32_t worker, int32_t count, nt_draw draw) {
    const nt_race race = nt_row_race(&work->row, draw);
    return nt_enter_key(&race, worker < count ? work->list.keys[worker] : 0);
}

/* The last warp cuts the list while the first warps give its entries their scores. The race counts
 * only if the cuts end among those entries, or the row has no more. */
NT_INLINE nt_record nt_race_short_list(nt_work *work, int32_t worker, int32_t listed) {
    const int32_t top_k = work->row.state.rules.sampling.top_k;
    const int32_t count = min(min(listed, NT_SHORTLIST_CAPACITY), top_k ? top_k : INT32_MAX);
    const nt_record mine = nt_race_list(work, worker, count, NT_DRAW_PLAIN);
    nt_survivors kept = {};
    if (worker >= NT_WORKERS - NT_WARP) {
        kept = nt_cut_short_list(work, worker & (NT_WARP - 1), count);
    }
    if (worker == NT_WORKERS - 1) {
        work->queued = (uint32_t)kept.possible;
    }
    nt_workers_sync();
    if (worker == NT_WORKERS - 1) {
        const bool ends = count == top_k || (count == listed && nt_is_all_listed(work)) ||
                          (work->orders.total.high && kept.possible < count);
        work->last_certain = ends ? work->list.keys[kept.certain - 1] : UINT64_MAX;
        work->kept_listed = kept.certain == kept.possible ? kept.certain : 0;
    }
    const nt_record nobody = {};
    return worker < (int32_t)work->queued ? mine : nobody;
}

NT_INLINE void nt_hand_in_short_race(nt_work *work, int32_t listed) {
    const int32_t worker = nt_worker();
    const nt_record mine = nt_race_short_list(work, worker, listed);
    const nt_record nobody = {};
    nt_hand_in_for_warp(work, worker,
                        worker < NT_SHORTLIST_CAPACITY ? nt_warp_combine(mine, NT_BEST_ENTRANT)
                                                       : nobody);
}

/* For the group, after that. The winner, or 0 if the list does not decide it. */
NT_INLINE nt_key nt_winner_of_short_race(const nt_work *work) {
    const nt_key winner = nt_best_key(work->of_warps, NT_WORKER_WARPS);
    return winner >= work->last_certain ? winner : 0;
}

/* A tile's part of the mass. `most` is the order of its top. */
NT_INLINE void nt_add_tile(const nt_work *work, int32_t tile, float top, float factor,
                           nt_record *sum) {
    const nt_tile_sum entry = nt_tile_sums(work)[tile];
    sum->first += nt_round(nt_real_measure({NT_MASS, top, factor}, entry.top) * entry.sum);
    sum->most = max(sum->most, nt_order(entry.top));
}

/* Lists the leading tokens. Then, in the raw view, it adds up the tile sums; in others, it draws
 * under the row's cuts. Hands in the result, which is nothing if the list is of no use. */
NT_INLINE void nt_shortlist(nt_work *work) {
    nt_guess(work, nt_worker(), NT_FEW_BINS);
    const int32_t count =
        nt_list_window(work, nt_common_view(work->orders.view), NT_GUESS_EXCHANGES);
    const int32_t worker = nt_worker();
    if (NT_RARELY(count == 0 || count > NT_LIST_CAPACITY)) {
        nt_hand_in_for_warp(work, worker, {});
    } else if (work->orders.view == NT_VIEW_RAW) {
        const nt_measure mass = nt_mass_measure(false, nt_key_value(work->list.keys[0]), 1.0F);
        nt_record sum = {};
        NT_WORKERS_FOR(tile, worker, work->tiles) {
            nt_add_tile(work, tile, mass.top, mass.factor, &sum);
        }
        nt_hand_in(work, worker, sum, NT_ADD_FIRST);
    } else {
        nt_hand_in_short_race(work, count);
    }
}

#endif
