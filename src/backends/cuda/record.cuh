/* A partial result, and how a warp combines one from each lane. */
#ifndef NT_CUDA_RECORD_CUH
#define NT_CUDA_RECORD_CUH

#include "base/group.h"
#include "base/race.h"

/* All zeros changes nothing. */
typedef struct __attribute__((aligned(16))) nt_record {
    uint64_t first;
    uint64_t second;
    float noise;
    uint32_t most;  /* combined by maximum under every rule */
    uint32_t found; /* set on the way between groups: the sender's flags */
} nt_record;

typedef enum nt_rule {
    NT_MAX_MOST,
    NT_ADD_FIRST,
    NT_ADD_BOTH,
    NT_MAX_FIRST,
    NT_MAX_BOTH,
    NT_BEST_ENTRANT
} nt_rule;

/* `first` orders as the score does, and `second` is the key. */
NT_INLINE nt_record nt_record_of(nt_entrant entrant) {
    return {entrant.key ? nt_score_order(entrant.score) : 0, entrant.key, entrant.noise, 0, 0};
}

NT_INLINE double nt_record_score(nt_record record) {
    const int64_t order = (int64_t)record.first;
    return record.second ? __longlong_as_double(order ^ (~order >> 63 | INT64_MIN))
                         : -(double)INFINITY;
}

/* nt_winner, of records. */
NT_INLINE nt_record nt_better(nt_record a, nt_record b) {
    const bool wins_tie = nt_tie_break(b.noise, b.second) > nt_tie_break(a.noise, a.second);
    return b.first > a.first || (b.first == a.first && wins_tie) ? b : a;
}

/* Leaves in the running only the lanes with the highest `score`. */
NT_INLINE bool nt_eliminate(bool running, uint32_t score) {
    return __reduce_max_sync(NT_ALL_LANES, running ? score : 0) == score && running;
}

/* The lane whose entrant wins, by the words of the score and then of the tie-break. */
NT_INLINE int32_t nt_best_lane(nt_record mine) {
    bool running = nt_eliminate(true, (uint32_t)(mine.first >> 32));
    const uint32_t lanes = __ballot_sync(NT_ALL_LANES, running && mine.first != 0);
    if (!NT_RARELY(lanes & (lanes - 1))) {
        return lanes ? nt_lowest_bit(lanes) : 0;
    }
    running = nt_eliminate(running, (uint32_t)mine.first);
    const uint64_t tie_break = nt_tie_break(mine.noise, mine.second);
    running = nt_eliminate(running, (uint32_t)(tie_break >> 32));
    running = nt_eliminate(running, (uint32_t)tie_break);
    return nt_lowest_bit(__ballot_sync(NT_ALL_LANES, running));
}

NT_INLINE nt_record nt_warp_combine(nt_record mine, nt_rule rule) {
    nt_record all = {0, 0, 0, __reduce_max_sync(NT_ALL_LANES, mine.most), 0};
    if (rule == NT_BEST_ENTRANT) {
        const int32_t lane = nt_best_lane(mine);
        all.first = __shfl_sync(NT_ALL_LANES, mine.first, lane);
        all.second = __shfl_sync(NT_ALL_LANES, mine.second, lane);
        all.noise = __shfl_sync(NT_ALL_LANES, mine.noise, lane);
    } else if (rule == NT_ADD_BOTH) {
        all.first = nt_warp_sum(mine.first);
        all.second = nt_warp_sum(mine.second);
    } else if (rule != NT_MAX_MOST) {
        all.first = rule == NT_ADD_FIRST ? nt_warp_sum(mine.first) : nt_warp_max(mine.first);
        all.second = rule == NT_MAX_BOTH ? nt_warp_max(mine.second) : 0;
    }
    return all;
}

/* Combines up to a warp's worth of records. */
NT_INLINE nt_record nt_combine_array(const nt_record *records, int32_t count, nt_rule rule) {
    const nt_record nothing = {};
    return nt_warp_combine(nt_lane() < count ? records[nt_lane()] : nothing, rule);
}

/* The key of the best entrant among them. */
NT_INLINE nt_key nt_best_key(const nt_record *records, int32_t count) {
    const nt_record nothing = {};
    return records[nt_best_lane(nt_lane() < count ? records[nt_lane()] : nothing)].second;
}

#endif
