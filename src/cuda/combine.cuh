/* Combines a record from every thread of a team or a crew, and gives the result to them all. */
#ifndef NT_CUDA_COMBINE_CUH
#define NT_CUDA_COMBINE_CUH

#include "core/key.h"
#include "core/team.h"
#include "cuda/device.h"

/* All zeros changes nothing. */
typedef struct __attribute__((aligned(16))) nt_record {
    uint64_t first;
    uint64_t second;
    uint32_t tiebreak;
    uint32_t most; /* combined by maximum under every rule */
} nt_record;

typedef enum nt_rule {
    NT_ADD_FIRST,
    NT_MAX_FIRST,
    NT_MAX_BOTH,
    /* The record with the highest `first`, then the highest `tiebreak`; `second` is a key, and last
     * comes its lower token. */
    NT_BEST
} nt_rule;

/* Teams write into each other's inboxes, and take the two in turns: nobody can be more than one
 * crew barrier ahead, so the one being read is never written. */
typedef struct nt_exchange {
    nt_record of_warps[NT_TEAM_WARPS];
    nt_record of_team;
    nt_record inbox[2][NT_MAX_CREW];
    uint32_t turn;
} nt_exchange;

/* The same place in another team's shared memory. */
NT_INLINE void *nt_in_team(void *mine, int32_t team) {
#if NT_HAS_CLUSTERS
    return __cluster_map_shared_rank(mine, (unsigned)team);
#else
    (void)team;
    return mine;
#endif
}

NT_INLINE uint64_t nt_warp_max(uint64_t mine) {
    const uint32_t high = __reduce_max_sync(NT_ALL_LANES, (uint32_t)(mine >> 32));
    const uint32_t low = __reduce_max_sync(NT_ALL_LANES, mine >> 32 == high ? (uint32_t)mine : 0);
    return (uint64_t)high << 32 | low;
}

/* Leaves in the running only the lanes with the highest `score`. */
NT_INLINE bool nt_eliminate(bool running, uint32_t score) {
    return __reduce_max_sync(NT_ALL_LANES, running ? score : 0) == score && running;
}

NT_INLINE int32_t nt_best_lane(nt_record mine) {
    bool running = nt_eliminate(true, (uint32_t)(mine.first >> 32));
    const uint32_t lanes = __ballot_sync(NT_ALL_LANES, running && mine.first != 0);
    if ((lanes & (lanes - 1)) == 0) {
        return lanes ? nt_lowest_bit(lanes) : 0;
    }
    running = nt_eliminate(running, (uint32_t)mine.first);
    running = nt_eliminate(running, mine.tiebreak);
    running = nt_eliminate(running, (uint32_t)mine.second & NT_LAST_TOKEN);
    return nt_lowest_bit(__ballot_sync(NT_ALL_LANES, running));
}

NT_INLINE nt_record nt_warp_combine(nt_record mine, nt_rule rule) {
    nt_record all = {0, 0, 0, __reduce_max_sync(NT_ALL_LANES, mine.most)};
    if (rule == NT_BEST) {
        const int32_t lane = nt_best_lane(mine);
        all.first = __shfl_sync(NT_ALL_LANES, mine.first, lane);
        all.second = __shfl_sync(NT_ALL_LANES, mine.second, lane);
        all.tiebreak = __shfl_sync(NT_ALL_LANES, mine.tiebreak, lane);
    } else {
        all.first = rule == NT_ADD_FIRST ? nt_warp_sum(mine.first) : nt_warp_max(mine.first);
        all.second = rule == NT_MAX_BOTH ? nt_warp_max(mine.second) : 0;
    }
    return all;
}

NT_INLINE nt_record nt_combine_array(const nt_record *records, int32_t count, nt_rule rule) {
    const nt_record nothing = {0, 0, 0, 0};
    return nt_warp_combine(nt_lane() < count ? records[nt_lane()] : nothing, rule);
}

/* `teams` is the crew's count, or 1 to combine within the team. */
NT_INLINE nt_record nt_combine(nt_exchange *exchange, nt_record mine, nt_rule rule, int32_t teams) {
    const nt_record of_warp = nt_warp_combine(mine, rule);
    if (nt_lane() == 0) {
        exchange->of_warps[nt_warp()] = of_warp;
    }
    nt_team_sync();
    if (nt_warp() == 0) {
        const uint32_t turn = exchange->turn ^ 1U;
        const nt_record of_team = nt_combine_array(exchange->of_warps, NT_TEAM_WARPS, rule);
        __syncwarp();
        if (teams > 1 && nt_lane() < teams) {
            *(nt_record *)nt_in_team(&exchange->inbox[turn][nt_crew_team()], nt_lane()) = of_team;
        }
        if (nt_lane() == 0 && teams > 1) {
            exchange->turn = turn;
        } else if (nt_lane() == 0) {
            exchange->of_team = of_team;
        }
    }
    if (teams == 1) {
        nt_team_sync();
        return exchange->of_team;
    }
    nt_crew_sync();
    return nt_combine_array(exchange->inbox[exchange->turn], teams, rule);
}

#endif
