/* Radix selection across ranks: where a window's running count or mass reaches a goal. Four rounds
 * find the value there. Equal values rank by id, and ids by rank, which then settles the token. */
#ifndef NT_SHARD_SEARCH_H
#define NT_SHARD_SEARCH_H

#include "shard/message.h"

NT_INLINE nt_search nt_search_for(uint64_t goal) {
    const nt_search search = {goal, nt_order(FLT_MAX), 32};
    return search;
}

/* The window's tokens whose values are still in question. */
NT_INLINE nt_window nt_searched_window(nt_search search, nt_window window) {
    const uint64_t span = ((uint64_t)1 << search.bits) - 1;
    window.high = nt_order_key(search.high, 0);
    return search.high > span ? nt_window_down_to(window, nt_order_key(search.high - (uint32_t)span,
                                                                       NT_LAST_TOKEN))
                              : window;
}

/* Fills the work's histogram from the body, and returns its buckets' shift. */
NT_INLINE int32_t nt_body_histogram(nt_part *part, nt_window window, nt_measure measure) {
    nt_histogram *histogram = &part->work->histogram;
    const nt_window of_body = nt_body_window(part, window);
    const bool fills = nt_has_body(part) && of_body.low <= of_body.high;
    if (fills) {
        nt_fill_histogram(part->work, part->view, of_body, measure);
    }
    NT_TEAM_FOR(i, fills ? 0 : NT_BUCKETS) {
        histogram->counts[i] = 0;
        histogram->measures[i] = 0;
    }
    nt_team_sync();
    return fills ? nt_bucket_shift(of_body) : 0;
}

/* Writes the amounts in the next digit's buckets. The work's histogram is as fine or finer. */
NT_OUTLINE void nt_put_digit(nt_part *part, nt_window window, nt_measure measure) {
    const nt_sharding *sharding = nt_sharding_of(part);
    const int32_t digit = nt_digit_bits(sharding->writes);
    const int32_t halves = nt_bucket_halves(sharding, sharding->writes);
    const int32_t at = sharding->outbox_length - nt_histogram_halves(sharding, sharding->writes);
    const int32_t shift = NT_TOKEN_BITS + part->findings.search.bits - digit;
    nt_ensure_open(part);
    window = nt_searched_window(part->findings.search, nt_weighty_window(window, measure));
    const int32_t finer = nt_body_histogram(part, window, measure);
    const int32_t run = 1 << NT_MIN(shift - finer, NT_BUCKET_BITS);
    uint64_t *amounts = part->work->list.before;
    NT_TEAM_FOR(bucket, 1 << digit) {
        amounts[bucket] = 0;
        for (int32_t i = bucket * run; i < NT_MIN((bucket + 1) * run, NT_BUCKETS); i++) {
            amounts[bucket] += nt_bucket_measure(&part->work->histogram, measure, i);
        }
    }
    nt_team_sync();
    for (int32_t i = 0; nt_team_leader() && i < part->head_count; i++) {
        const nt_key key = nt_head_key(part, window, i);
        if (key) {
            amounts[(window.high - key) >> shift] += nt_measure_of(measure, nt_key_value(key));
        }
    }
    nt_team_sync();
    NT_TEAM_FOR(bucket, 1 << digit) {
        nt_put(part, at + bucket * halves, halves, amounts[bucket]);
    }
}

/* Summed over the first `ranks` ranks. The first digit was counted in each rank's own view. */
NT_OUTLINE uint64_t nt_get_bucket(const nt_part *part, int32_t ranks, int32_t bucket) {
    const nt_sharding *sharding = nt_sharding_of(part);
    const int32_t halves = nt_bucket_halves(sharding, sharding->reads);
    const int32_t at = sharding->inbox_length - nt_histogram_halves(sharding, sharding->reads);
    uint64_t sum = 0;
    for (int32_t rank = 0; rank < ranks; rank++) {
        if (sharding->reads != NT_OFFER || nt_get_view(part, rank) == part->findings.view) {
            sum += nt_get(part, rank, at + bucket * halves, halves);
        }
    }
    return sum;
}

/* Narrows the search to the bucket that reaches the goal, and returns that. If none does, it ends
 * the search and returns -1. The buckets' amounts are left in list.keys. */
NT_OUTLINE int32_t nt_get_digit(nt_part *part) {
    nt_search *search = &part->findings.search;
    uint64_t *amounts = part->work->list.keys;
    const int32_t digit = nt_digit_bits(nt_sharding_of(part)->reads);
    search->bits -= digit;
    nt_team_sync();
    for (int32_t base = 0; base < 1 << digit; base += NT_TEAM_SIZE) {
        const uint64_t mine = nt_get_bucket(part, nt_ranks(part), base + nt_team_rank());
        amounts[base + nt_team_rank()] = mine;
        uint64_t all = 0;
        const uint64_t before = nt_team_prefix(mine, &all);
        if (all >= search->goal) {
            const int32_t bucket = base + nt_team_first(before + mine >= search->goal);
            search->goal -= nt_team_max(before < search->goal ? before : 0);
            search->high -= (uint32_t)bucket << search->bits;
            return bucket;
        }
        search->goal -= all;
    }
    search->goal = 0;
    return -1;
}

/* The key of the rank's `count`-th token in a window of equal values, which has that many. */
NT_INLINE nt_key nt_part_select(nt_part *part, nt_window tied, uint64_t count) {
    nt_ensure_open(part);
    const uint64_t in_head = nt_head_sum(part, tied, nt_count_measure());
    if (count > in_head) {
        return nt_has_body(part)
                   ? nt_global_key(part, nt_select_by_radix(part->work, part->view,
                                                            nt_body_window(part, tied),
                                                            nt_count_measure(), count - in_head))
                   : 0;
    }
    for (; count > 0; count--) {
        tied.high = nt_head_first(part, tied) - 1;
    }
    return tied.high + 1;
}

/* After the last digit, whose bucket this is: the lowest key that the rank keeps of its own. */
NT_OUTLINE nt_key nt_end_search(nt_part *part, int32_t bucket, nt_window window,
                                nt_measure measure) {
    const nt_search search = part->findings.search;
    const nt_window tied = nt_searched_window(search, window);
    const int32_t rank = nt_sharding_of(part)->rank;
    const uint64_t before = nt_get_bucket(part, rank, bucket);
    const uint64_t each = nt_measure_of(measure, nt_order_value(search.high));
    if (before >= search.goal) {
        return tied.high + 1;
    }
    if (nt_get_bucket(part, rank + 1, bucket) <= search.goal || each == 0) {
        return tied.low;
    }
    return nt_part_select(part, tied, NT_CEIL_DIV(search.goal - before, each));
}

#endif
