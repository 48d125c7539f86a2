/* The chores that list a row's leading tokens: guess a floor, gather what is above it, and sort
 * that. The workers make these exchanges themselves, and the usual top-k draw is one chore from end
 * to end, since every hand-over to the team and back costs about half a microsecond. */
#ifndef NT_CUDA_SHORTLIST_CUH
#define NT_CUDA_SHORTLIST_CUH

#include "cuda/scan.cuh"

/* The largest k that is drawn in one chore: each lane of a warp cuts this many entries. */
#define NT_LANE_ENTRIES 4
#define NT_LARGEST_FUSED_K (NT_LANE_ENTRIES * NT_WARP)

/* Folds the block's bounds into its share of `count` groups, and sends them to the crew. */
NT_INLINE void nt_group_bounds(nt_work *work, int32_t worker, int32_t count, uint32_t turn) {
    const uint32_t *bounds = nt_bounds_of(work, work->orders.view);
    const int32_t share = count >> nt_lowest_bit(nt_crew_teams());
    const int32_t shift = work->layout.shift;
    const int32_t blocks = nt_local_blocks(work);
    NT_WORKERS_FOR(item, worker, count) {
        const int32_t group = item & (share - 1);
        uint32_t most = 0;
        NT_NO_UNROLL
        for (int32_t base = group; base < blocks; base += 5 * share) {
            NT_UNROLL
            for (int32_t i = 0; i < 5; i++) {
                most =
                    max(most, base + i * share < blocks ? bounds[(base + i * share) >> shift] : 0);
            }
        }
        uint32_t *place = &work->groups[nt_crew_team() * share + group];
        if (nt_crew_teams() > 1) {
            nt_send_word(turn, place, item >> nt_lowest_bit(share), most);
        } else {
            *place = most;
        }
    }
}

NT_INLINE int32_t nt_count_reaching(uint4 four, uint32_t floor) {
    return (four.x >= floor) + (four.y >= floor) + (four.z >= floor) + (four.w >= floor);
}

/* For one warp. Bisects for a value that `count` of the groups reach, or a few more. */
NT_INLINE nt_key nt_bisect_groups(const nt_work *work, int32_t lane, int32_t groups,
                                  int32_t count) {
    const uint4 *fours = (const uint4 *)work->groups + lane;
    const uint4 a = fours[0];
    const uint4 b = fours[NT_WARP];
    /* The answer is mostly between these groups' lowest and highest, which saves half the steps. */
    const uint32_t lowest =
        min(min(min(a.x, a.y), min(a.z, a.w)), min(min(b.x, b.y), min(b.z, b.w)));
    const uint32_t highest =
        max(max(max(a.x, a.y), max(a.z, a.w)), max(max(b.x, b.y), max(b.z, b.w)));
    uint32_t reached = 0;
    uint32_t missed = __reduce_max_sync(NT_ALL_LANES, highest) + 1;
    uint32_t trial = __reduce_min_sync(NT_ALL_LANES, lowest);
    bool close = false;
    NT_NO_UNROLL
    for (; missed - reached > 1 && !close; trial = reached + (missed - reached) / 2) {
        int32_t mine = nt_count_reaching(a, trial) + nt_count_reaching(b, trial);
#pragma unroll 7
        for (int32_t i = NT_FEW_GROUPS / 4; i < groups / 4; i += NT_WARP) {
            mine += nt_count_reaching(fours[i], trial);
        }
        const int32_t reaching = __reduce_add_sync(NT_ALL_LANES, mine);
        reached = reaching >= count ? trial : reached;
        missed = reaching >= count ? missed : trial;
        close = reaching >= count && reaching <= count + count / 4 + 8;
    }
    return nt_order_key(reached, NT_LAST_TOKEN);
}

/* Raises the low end of the orders' window to a guess for the orders' count of tokens. */
NT_INLINE void nt_guess(nt_work *work, int32_t worker, int32_t groups, uint32_t *turn) {
    nt_group_bounds(work, worker, groups, *turn);
    if (nt_crew_teams() == 1) {
        nt_workers_sync();
    }
    if (worker < NT_WARP) {
        if (nt_crew_teams() > 1) {
            nt_post(*turn, {}, (uint32_t)groups * sizeof *work->groups);
            nt_receive(*turn);
        }
        const nt_key floor = nt_bisect_groups(work, worker, groups, work->orders.count);
        if (worker == 0) {
            work->orders.window = nt_window_down_to(work->orders.window, floor);
        }
    }
    *turn += nt_crew_teams() > 1;
    nt_workers_sync();
}

/* Gives every block the keys that all have staged in list.before, if they fit. Returns how many. */
NT_INLINE int32_t nt_share_staged(nt_work *work, int32_t worker, uint32_t *turn) {
    const int32_t teams = nt_crew_teams();
    const int32_t lane = worker & (NT_WARP - 1);
    const uint32_t staged = work->staged;
    if (worker < NT_WARP) {
        nt_post(*turn, {0, 0, 0, staged, 0}, 0);
    }
    const nt_record *inbox = nt_receive((*turn)++);
    const uint32_t theirs = lane < teams ? inbox[lane].most : 0;
    const uint32_t count = __reduce_add_sync(NT_ALL_LANES, theirs);
    const uint32_t start = __reduce_add_sync(NT_ALL_LANES, lane < nt_crew_team() ? theirs : 0);
    const bool fits = count <= NT_LIST_CAPACITY;
    NT_WORKERS_FOR(item, worker, fits ? (int32_t)staged * teams : 0) {
        const int32_t i = item >> nt_lowest_bit(teams);
        nt_send_long(*turn, &work->gathered[start + i], item & (teams - 1), work->list.before[i]);
    }
    nt_workers_sync(); /* all have read the inbox */
    if (worker < NT_WARP) {
        nt_post(*turn, {}, fits ? count * (uint32_t)sizeof(nt_key) : 0);
    }
    nt_receive((*turn)++);
    return (int32_t)count;
}

/* Sorts the gathered keys into the list. They are distinct, so each one's place is the number above
 * it. Several workers count for one key. */
NT_INLINE void nt_sort_list(nt_work *work, int32_t worker, int32_t count) {
    const nt_key *keys = nt_crew_teams() > 1 ? work->gathered : work->list.before;
    const int32_t split_log2 = count <= NT_WORKERS / 4 ? 2 : count <= NT_WORKERS / 2 ? 1 : 0;
    const int32_t split = 1 << split_log2;
    const int32_t part = worker & (split - 1);
    NT_NO_UNROLL
    for (int32_t base = worker & -NT_WARP; base < count * split; base += NT_WORKERS) {
        const int32_t i = (base + (worker & (NT_WARP - 1))) >> split_log2;
        const nt_key key = keys[NT_MIN(i, count - 1)];
        int32_t above = 0;
        NT_NO_UNROLL
        for (int32_t from = part; from < count; from += 8 * split) {
            NT_UNROLL
            for (int32_t j = 0; j < 8; j++) {
                above += (from + j * split < count ? keys[from + j * split] : 0) > key;
            }
        }
        above += split > 1 ? __shfl_xor_sync(NT_ALL_LANES, above, 1) : 0;
        above += split > 2 ? __shfl_xor_sync(NT_ALL_LANES, above, 2) : 0;
        if (i < count && part == 0) {
            work->list.keys[above] = key;
        }
    }
}

/* Lists the orders' window, and returns its size, or some number above the capacity. */
template <int DTYPE>
NT_INLINE int32_t nt_list_window(nt_work *work, int32_t worker, uint32_t *turn) {
    nt_scan<DTYPE>(work, worker, NT_CHORE_GATHER, 0);
    nt_workers_sync();
    const int32_t count =
        nt_crew_teams() > 1 ? nt_share_staged(work, worker, turn) : (int32_t)work->staged;
    nt_sort_list(work, worker, count <= NT_LIST_CAPACITY ? count : 0);
    nt_workers_sync();
    return count;
}

/* Leaves the team what it needs of the workers' exchanges. */
NT_INLINE void nt_end_listing(nt_work *work, int32_t worker, uint32_t turn, int32_t count) {
    if (worker == 0) {
        nt_mail.turn = turn;
        work->listed = count;
    }
}

/* For one warp. How many of the list's first `count` entries top-p and min-p leave. */
NT_INLINE int32_t nt_cut_short_list(const nt_work *work, int32_t lane, int32_t count) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    const float top = nt_key_value(work->list.keys[0]);
    const int32_t first = lane * NT_LANE_ENTRIES;
    float values[NT_LANE_ENTRIES];
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        values[i] = first + i < count ? nt_key_value(work->list.keys[first + i]) : -INFINITY;
    }
    NT_NO_UNROLL
    for (nt_plan plan = sampling->cuts; plan; plan = NT_PLAN_REST(plan)) {
        if (NT_PLAN_STEP(plan) == NT_TOP_P) {
            const nt_measure mass =
                nt_mass_measure(work->row.linear, top, sampling->cut_temperature);
            uint64_t through[NT_LANE_ENTRIES + 1] = {0};
            NT_UNROLL
            for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
                through[i + 1] = through[i] + nt_measure_of(mass, values[i]);
            }
            uint64_t total = 0;
            const uint64_t before = nt_warp_prefix(through[NT_LANE_ENTRIES], &total);
            const uint64_t goal = nt_nucleus_mass(sampling->top_p, total);
            NT_UNROLL
            for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
                values[i] = before + through[i] < goal ? values[i] : -INFINITY;
            }
        } else if (NT_PLAN_STEP(plan) == NT_MIN_P) {
            const double floor = nt_min_p_floor(sampling, work->row.linear, top);
            NT_UNROLL
            for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
                values[i] = (double)values[i] >= floor ? values[i] : -INFINITY;
            }
        }
    }
    int32_t kept = 0;
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_ENTRIES; i++) {
        kept += values[i] > -INFINITY;
    }
    return __reduce_add_sync(NT_ALL_LANES, kept);
}

NT_INLINE nt_record nt_enter_key(const nt_race *race, nt_key key) {
    const nt_record nobody = {};
    return key ? nt_record_of(nt_enter(
                     race, key, nt_noise_of_block(race->noise, nt_key_token(key) / NT_BLOCK)))
               : nobody;
}

/* The last warp cuts the list's first `count` entries while the first warps give them their scores.
 */
NT_INLINE nt_record nt_race_short_list(nt_work *work, int32_t worker, int32_t count) {
    const nt_race race = nt_row_race(&work->row, NT_DRAW_PLAIN);
    const nt_record mine = nt_enter_key(&race, worker < count ? work->list.keys[worker] : 0);
    if (worker >= NT_WORKERS - NT_WARP) {
        const int32_t kept = nt_cut_short_list(work, worker & (NT_WARP - 1), count);
        if (worker == NT_WORKERS - 1) {
            work->queued = (uint32_t)kept;
        }
    }
    nt_workers_sync();
    const nt_record nobody = {};
    return worker < (int32_t)work->queued ? mine : nobody;
}

/* A tile's part of the mass. `most` is the order of its top. */
NT_INLINE void nt_add_tile(const nt_work *work, int32_t tile, float top, float factor,
                           nt_record *sum) {
    const nt_tile_sum entry = nt_tile_sums(work)[tile];
    sum->first += nt_round(nt_real_measure({NT_MASS, top, factor}, entry.top) * entry.sum);
    sum->most = max(sum->most, nt_order(entry.top));
}

/* Lists the leading tokens. Then, in the raw view, it adds up the tile sums; in others, it draws
 * under top-k, if the guess was good enough for that. Hands in the result. */
template <int DTYPE> NT_INLINE void nt_shortlist(nt_work *work, int32_t worker) {
    uint32_t turn = nt_mail.turn;
    nt_guess(work, worker, NT_FEW_GROUPS, &turn);
    const int32_t count = nt_list_window<DTYPE>(work, worker, &turn);
    const bool usable = count > 0 && count <= NT_LIST_CAPACITY;
    nt_end_listing(work, worker, turn, count);
    if (usable && work->orders.view == NT_VIEW_RAW) {
        const nt_measure mass = nt_mass_measure(false, nt_key_value(work->list.keys[0]), 1.0F);
        nt_record sum = {};
        NT_WORKERS_FOR(tile, worker, work->tiles) {
            nt_add_tile(work, tile, mass.top, mass.factor, &sum);
        }
        nt_hand_in(work, worker, sum, NT_ADD_FIRST);
    } else if (usable) {
        const int32_t top_k = work->row.state.rules.sampling.top_k;
        nt_hand_in(work, worker, nt_race_short_list(work, worker, NT_MIN(count, top_k)),
                   NT_BEST_ENTRANT);
    }
}

#endif
