/* The primitives that find tokens by rank. */
#ifndef NT_CPU_SEARCH_H
#define NT_CPU_SEARCH_H

#include "cpu/work.h"

/* The first of the block's tokens in the window, or 0. */
NT_INLINE nt_key nt_first_in_block(const nt_work *work, nt_view view, nt_window window,
                                   int32_t block) {
    nt_lanes lanes;
    const uint32_t inside = nt_open_block(work, view, window, block, &lanes);
    if (!inside) {
        return 0;
    }
    nt_lanes_keep(&lanes, inside);
    const uint32_t largest = nt_lanes_at_least(&lanes, nt_vec_largest(nt_lanes_fold(&lanes)));
    return nt_lane_key(&lanes, block, (uint32_t)nt_lowest_bit(largest));
}

NT_OUTLINE nt_key nt_first(nt_work *work, nt_view view, nt_window window) {
    const int32_t likeliest = nt_largest_block(work->bounds, work->groups);
    if (likeliest < 0) {
        return 0;
    }
    nt_key first = nt_first_in_block(work, view, window, likeliest);
    if (first && nt_key_value(first) == *nt_value_at(work->bounds, likeliest)) {
        return first;
    }
    const int32_t blocks = nt_pick_blocks(work, nt_window_before(window, first));
    for (int32_t i = 0; i < blocks; i++) {
        if (nt_block_key(work, work->picked[i]) > first) {
            const nt_key key =
                nt_first_in_block(work, view, nt_window_before(window, first), work->picked[i]);
            first = NT_MAX(first, key);
        }
    }
    return first;
}

/* Folds the bounds into `count` groups in work->spare: each lane is then some block's bound. */
NT_INLINE void nt_fold_bounds(nt_work *work, int32_t count) {
    for (int32_t group = 0; group < count; group++) {
        nt_lanes folded = work->bounds[group];
        for (int32_t other = group + count; other < work->groups; other += count) {
            for (int32_t i = 0; i < NT_BLOCK_VECS; i++) {
                folded.vectors[i] = nt_vec_max(folded.vectors[i], work->bounds[other].vectors[i]);
            }
        }
        work->spare[group] = folded;
    }
}

/* Bisects, bit by bit, for a value that `count` of the folded bounds reach, or a few more. */
NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count) {
    (void)view;
    if (count > nt_block_count(&work->row) / 2) {
        return 0;
    }
    const int32_t groups = NT_MIN(NT_CEIL_DIV(4 * count, NT_BLOCK), work->groups);
    nt_fold_bounds(work, groups);
    uint32_t floor = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        const float trial = nt_order_value(floor | bit);
        const float *folded = (const float *)work->spare;
        int32_t reaching = 0;
        for (int32_t i = 0; i < groups * NT_BLOCK; i++) {
            reaching += folded[i] >= trial;
        }
        floor |= reaching >= count ? bit : 0;
        if (reaching >= count && reaching <= count + count / 16) {
            break;
        }
    }
    return nt_order_key(floor, NT_LAST_TOKEN);
}

/* Merges two runs that are in order. It has no branch on the keys, which would be mispredicted. */
NT_INLINE void nt_merge(const nt_key *left, const nt_key *right, const nt_key *end,
                        nt_key *merged) {
    const nt_key *const middle = right;
    while (left < middle && right < end) {
        const bool take_left = *left > *right;
        *merged++ = take_left ? *left : *right;
        left += take_left;
        right += !take_left;
    }
    for (const nt_key *rest = left < middle ? left : right; rest < (left < middle ? middle : end);
         rest++) {
        *merged++ = *rest;
    }
}

/* Keys are distinct, so each one's place is the number above it: a count that vectorises. */
NT_INLINE void nt_sort_by_counting(const nt_key *keys, int32_t count, nt_key *sorted) {
    for (int32_t i = 0; i < count; i++) {
        int64_t above = 0;
        for (int32_t j = 0; j < count; j++) {
            above += (int64_t)keys[j] > (int64_t)keys[i];
        }
        sorted[above] = keys[i];
    }
}

#define NT_COUNTED_RUN 128

/* Sorts the keys that were gathered in list->before into list->keys. */
NT_INLINE void nt_sort_list(nt_list *list, int32_t count) {
    for (int32_t start = 0; start < count; start += NT_COUNTED_RUN) {
        nt_sort_by_counting(list->before + start, NT_MIN(count - start, NT_COUNTED_RUN),
                            list->keys + start);
    }
    for (int32_t run = NT_COUNTED_RUN; run < count; run *= 2) {
        memcpy(list->before, list->keys, (size_t)count * sizeof *list->keys);
        for (int32_t start = 0; start + run < count; start += 2 * run) {
            nt_merge(list->before + start, list->before + start + run,
                     list->before + NT_MIN(start + 2 * run, count), list->keys + start);
        }
    }
}

NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window) {
    const int32_t blocks = nt_pick_blocks(work, window);
    int32_t count = 0;
    for (int32_t i = 0; i < blocks; i++) {
        nt_lanes lanes;
        NT_FOR_EACH_BIT(lane, nt_open_block(work, view, window, work->picked[i], &lanes)) {
            if (count == NT_LIST_CAPACITY) {
                return count + 1;
            }
            work->list.before[count++] = nt_lane_key(&lanes, work->picked[i], lane);
        }
    }
    nt_sort_list(&work->list, count);
    return count;
}

NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure) {
    nt_histogram *histogram = &work->histogram;
    const int32_t shift = nt_bucket_shift(window);
    const int32_t blocks = nt_pick_blocks(work, window);
    nt_window seen = {window.high, window.low};
    memset(histogram, 0, sizeof *histogram);
    for (int32_t i = 0; i < blocks; i++) {
        nt_lanes lanes;
        NT_FOR_EACH_BIT(lane, nt_open_block(work, view, window, work->picked[i], &lanes)) {
            const nt_key key = nt_lane_key(&lanes, work->picked[i], lane);
            const nt_key bucket = (window.high - key) >> shift;
            histogram->counts[bucket]++;
            if (measure.kind != NT_COUNT) {
                histogram->measures[bucket] += nt_measure_of(measure, lanes.values[lane]);
            }
            seen.low = NT_MIN(seen.low, key);
            seen.high = NT_MAX(seen.high, key);
        }
    }
    return seen;
}

#endif
