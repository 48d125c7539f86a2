/* The primitives that find tokens by rank. */
#ifndef NT_CUDA_SEARCH_CUH
#define NT_CUDA_SEARCH_CUH

#include "cuda/work.cuh"

NT_OUTLINE nt_key nt_first_by_chunks(nt_work *work, nt_view view, nt_window window) {
    nt_record mine = {0, 0, 0, 0};
    NT_FOR_EACH_CHUNK(first, work, view, window) {
        float values[NT_CHUNK];
        for (uint32_t inside = nt_open_chunk(work, view, window, first, values); inside;) {
            const nt_key key = nt_take_key(values, first, &inside);
            mine.first = NT_MAX(mine.first, key);
        }
    }
    return nt_crew_combine(work, mine, NT_MAX_FIRST).first;
}

/* Each warp opens its best block. That settles it unless edits left an unopened bound too high. */
NT_OUTLINE nt_key nt_first(nt_work *work, nt_view view, nt_window window) {
    const uint32_t *bounds = nt_bounds_of(work, view);
    nt_leaders leaders = {0, 0, 0};
    NT_TEAM_FOR(index, nt_local_blocks(work) / NT_QUAD) {
        uint32_t quad[NT_QUAD];
        nt_load_quad(work, bounds, index * NT_QUAD, quad);
        NT_UNROLL
        for (int32_t i = 0; i < NT_QUAD; i++) {
            nt_note_leader(&leaders, quad[i], nt_global_block(index * NT_QUAD) + i);
        }
    }
    nt_record mine = {0, 0, 0, 0};
    mine.first = nt_open_leader(work, view, window, leaders, &mine.most);
    const nt_record all = nt_crew_combine(work, mine, NT_MAX_FIRST);
    const bool attained = !work->row.touched && work->layout.shift == 0 && nt_is_open_ended(window);
    const nt_window earlier = nt_window_before(window, all.first);
    if (attained || nt_order_key(all.most, 0) < earlier.low) {
        return all.first;
    }
    const nt_key better = nt_first_by_chunks(work, view, earlier);
    return better ? better : all.first;
}

/* Folds each team's bounds into its share of `count` groups, and gives every team all of them. */
NT_INLINE void nt_share_groups(nt_work *work, const uint32_t *bounds, int32_t count) {
    const int32_t share = count >> nt_lowest_bit(nt_crew_teams());
    const int32_t shift = work->layout.shift;
    NT_TEAM_FOR(item, count) {
        const int32_t group = item & (share - 1);
        uint32_t most = 0;
#pragma unroll 5
        for (int32_t local = group; local < nt_local_blocks(work); local += share) {
            most = max(most, bounds[local >> shift]);
        }
        uint32_t *place = &work->groups[nt_crew_team() * share + group];
        *(nt_crew_teams() > 1 ? (uint32_t *)nt_in_team(place, item >> nt_lowest_bit(share))
                              : place) = most;
    }
    nt_crew_sync();
}

/* Bisects, bit by bit, for a value that `count` of the groups reach, or a few more. */
NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count) {
    if (count > NT_MAX_GROUPS * 3 / 4 || count > nt_block_count(&work->row) / 2) {
        return 0;
    }
    const bool few = count <= NT_TEAM_SIZE / 2;
    nt_share_groups(work, nt_bounds_of(work, view), few ? NT_TEAM_SIZE : NT_MAX_GROUPS);
    const uint32_t mine = work->groups[nt_team_rank()];
    uint32_t floor = 0;
    NT_NO_UNROLL
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        int32_t reaching = nt_team_count(mine >= (floor | bit));
        for (int32_t base = NT_TEAM_SIZE; !few && base < NT_MAX_GROUPS; base += NT_TEAM_SIZE) {
            reaching += nt_team_count(work->groups[base + nt_team_rank()] >= (floor | bit));
        }
        floor |= reaching >= count ? bit : 0;
        if (reaching >= count && reaching <= count + count / 4 + 8) {
            break;
        }
    }
    return nt_order_key(floor, NT_LAST_TOKEN);
}

/* Gives every team the keys that all have staged in list.before, if they fit. Returns how many. */
NT_INLINE int32_t nt_share_staged(nt_work *work) {
    const int32_t teams = nt_crew_teams();
    const uint32_t staged = work->staged;
    if (nt_team_rank() < teams) {
        *(uint32_t *)nt_in_team(&work->staged_by[nt_crew_team()], nt_team_rank()) = staged;
    }
    nt_crew_sync();
    const uint32_t theirs = nt_lane() < teams ? work->staged_by[nt_lane()] : 0;
    const uint32_t count = __reduce_add_sync(NT_ALL_LANES, theirs);
    const uint32_t start = __reduce_add_sync(NT_ALL_LANES, nt_lane() < nt_crew_team() ? theirs : 0);
    NT_TEAM_FOR(item, count <= NT_LIST_CAPACITY ? (int32_t)staged * teams : 0) {
        const int32_t i = item >> nt_lowest_bit(teams);
        *(nt_key *)nt_in_team(&work->gathered[start + i], item & (teams - 1)) =
            work->list.before[i];
    }
    nt_crew_sync();
    return (int32_t)count;
}

/* Keys are distinct, so each one's place is the number above it. Several threads count for one key.
 */
NT_INLINE void nt_sort_by_counting(const nt_key *keys, int32_t count, nt_key *sorted) {
    const int32_t split_log2 = count <= NT_TEAM_SIZE / 4 ? 2 : count <= NT_TEAM_SIZE / 2 ? 1 : 0;
    const int32_t split = 1 << split_log2;
    const int32_t i = nt_team_rank() >> split_log2;
    const nt_key key = i < count ? keys[i] : 0;
    int32_t above = 0;
#pragma unroll 4
    for (int32_t j = nt_team_rank() & (split - 1); j < (i < count ? count : 0); j += split) {
        above += keys[j] > key;
    }
    for (int32_t distance = 1; distance < split; distance *= 2) {
        above += __shfl_xor_sync(NT_ALL_LANES, above, distance);
    }
    if (i < count && (nt_team_rank() & (split - 1)) == 0) {
        sorted[above] = key;
    }
    nt_team_sync();
}

NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window) {
    if (nt_team_leader()) {
        work->staged = 0;
    }
    NT_FOR_EACH_CHUNK(first, work, view, window) {
        float values[NT_CHUNK];
        uint32_t inside = nt_open_chunk(work, view, window, first, values);
        uint32_t at = inside ? atomicAdd(&work->staged, (uint32_t)__popc(inside)) : 0;
        while (inside && at < NT_LIST_CAPACITY) {
            work->list.before[at++] = nt_take_key(values, first, &inside);
        }
    }
    nt_team_sync();
    const bool shared = nt_crew_teams() > 1;
    const int32_t count = shared ? nt_share_staged(work) : (int32_t)work->staged;
    nt_sort_by_counting(shared ? work->gathered : work->list.before,
                        count <= NT_LIST_CAPACITY ? count : 0, work->list.keys);
    return count;
}

/* Shared memory adds 32 bits natively, and 64 only by a loop that suffers from contention. */
NT_INLINE void nt_add_to_bucket(uint64_t *bucket, uint64_t amount) {
    uint32_t *halves = (uint32_t *)bucket;
    const uint32_t low = (uint32_t)amount;
    const uint32_t high =
        (uint32_t)(amount >> 32) + (atomicAdd(&halves[0], low) + low < low ? 1U : 0U);
    if (high) {
        atomicAdd(&halves[1], high);
    }
}

/* Makes each team's histogram the sum of all. They are complete. */
NT_INLINE void nt_share_histograms(nt_histogram *histogram, bool measured) {
    enum { EACH = NT_BUCKETS / NT_TEAM_SIZE };
    uint64_t measures[EACH] = {0};
    uint32_t counts[EACH] = {0};
#pragma unroll 2
    for (int32_t team = 0; team < nt_crew_teams(); team++) {
        const nt_histogram *theirs =
            (const nt_histogram *)nt_in_team(histogram, team ^ nt_crew_team());
        NT_UNROLL
        for (int32_t i = 0; i < EACH; i++) {
            counts[i] += theirs->counts[i * NT_TEAM_SIZE + nt_team_rank()];
            measures[i] += measured ? theirs->measures[i * NT_TEAM_SIZE + nt_team_rank()] : 0;
        }
    }
    nt_crew_sync();
    NT_UNROLL
    for (int32_t i = 0; i < EACH; i++) {
        histogram->counts[i * NT_TEAM_SIZE + nt_team_rank()] = counts[i];
        histogram->measures[i * NT_TEAM_SIZE + nt_team_rank()] = measures[i];
    }
    nt_team_sync();
}

NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure) {
    nt_histogram *histogram = &work->histogram;
    const int32_t shift = nt_bucket_shift(window);
    nt_record mine = {0, 0, 0, 0}; /* the highest key, and the complement of the lowest */
    nt_team_sync();
    NT_TEAM_FOR(i, NT_BUCKETS) {
        histogram->counts[i] = 0;
        histogram->measures[i] = 0;
    }
    NT_FOR_EACH_CHUNK(first, work, view, window) {
        float values[NT_CHUNK];
        for (uint32_t inside = nt_open_chunk(work, view, window, first, values); inside;) {
            const nt_key key = nt_take_key(values, first, &inside);
            const uint32_t bucket = (uint32_t)((window.high - key) >> shift);
            atomicAdd(&histogram->counts[bucket], 1U);
            if (measure.kind != NT_COUNT) {
                nt_add_to_bucket(&histogram->measures[bucket],
                                 nt_measure_of(measure, nt_key_value(key)));
            }
            mine.first = NT_MAX(mine.first, key);
            mine.second = NT_MAX(mine.second, ~key);
        }
    }
    const nt_record all = nt_crew_combine(work, mine, NT_MAX_BOTH);
    if (nt_crew_teams() > 1) {
        nt_share_histograms(histogram, measure.kind != NT_COUNT);
    }
    return {~all.second, all.first};
}

#endif
