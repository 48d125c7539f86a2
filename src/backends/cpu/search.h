/* The primitives that find tokens by rank. */
#ifndef NT_CPU_SEARCH_H
#define NT_CPU_SEARCH_H

#include "backends/cpu/batch.h"
#include "backends/cpu/sort.h"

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
    const int32_t likeliest = nt_largest_block(work->bounds, work->tiles);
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

/* From the last block back, so that only a lower value replaces the last so far. */
NT_OUTLINE nt_key nt_last(nt_work *work, nt_view view, nt_window window) {
    nt_key last = 0;
    float lowest = INFINITY;
    for (int32_t i = nt_pick_blocks(work, window) - 1; i >= 0; i--) {
        nt_lanes lanes;
        const uint32_t inside = nt_open_block(work, view, window, work->picked[i], &lanes);
        NT_FOR_EACH_BIT(lane, inside & ~nt_lanes_at_least(&lanes, lowest)) {
            if (lanes.values[lane] <= lowest) {
                lowest = lanes.values[lane];
                last = nt_lane_key(&lanes, work->picked[i], lane);
            }
        }
    }
    return last;
}

/* Folds the bounds into `count` tiles in work->spare: each lane is then some block's bound. */
NT_INLINE void nt_fold_bounds(nt_work *work, int32_t count) {
    for (int32_t tile = 0; tile < count; tile++) {
        nt_lanes folded = work->bounds[tile];
        for (int32_t other = tile + count; other < work->tiles; other += count) {
            for (int32_t i = 0; i < NT_BLOCK_VECS; i++) {
                folded.vectors[i] = nt_vec_max(folded.vectors[i], work->bounds[other].vectors[i]);
            }
        }
        work->spare[tile] = folded;
    }
}

NT_INLINE int32_t nt_count_at_least(const nt_lanes *tiles, int32_t count, float floor) {
    const float *values = (const float *)tiles;
    int32_t reaching = 0;
    for (int32_t i = 0; i < count * NT_BLOCK; i++) {
        reaching += values[i] >= floor;
    }
    return reaching;
}

/* Bisects, bit by bit, for the order of a value that `count` of the tiles' values reach, or a few
 * more. It is 0 if there is none. */
NT_INLINE uint32_t nt_bisect(const nt_lanes *values, int32_t tiles, int32_t count) {
    uint32_t floor = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        const int32_t reaching = nt_count_at_least(values, tiles, nt_order_value(floor | bit));
        floor |= reaching >= count ? bit : 0;
        if (reaching >= count && reaching <= count + count / 16) {
            break;
        }
    }
    return floor;
}

/* A floor that `count` blocks reach. */
NT_INLINE nt_key nt_guess_from_bounds(nt_work *work, int32_t count) {
    const int32_t tiles = NT_MIN(NT_CEIL_DIV(4 * count, NT_BLOCK), work->tiles);
    nt_fold_bounds(work, tiles);
    const uint32_t floor = nt_bisect(work->spare, tiles, count);
    const float value = nt_order_value(floor);
    if (!(value > -INFINITY) || nt_count_at_least(work->spare, tiles, value) <= 2 * count) {
        return nt_order_key(floor, NT_LAST_TOKEN);
    }
    /* Many bounds are equal, so the floor has to fall between tokens of that value. */
    nt_pick(work, work->bounds, nt_lowest_key(value));
    return nt_order_key(floor, (work->picked[count - 1] + 1) * NT_BLOCK - 1);
}

/* For more tokens than the bounds can speak of: a quantile of one block from each tile. */
NT_INLINE nt_key nt_guess_from_sample(nt_work *work, nt_view view, int32_t count) {
    const int32_t tiles = nt_block_count(&work->row) / NT_BLOCK;
    for (int32_t tile = 0; tile < tiles; tile++) {
        nt_load_block(work, view, nt_live_window(&work->row), tile * NT_BLOCK + NT_BLOCK / 2,
                      &work->spare[tile]);
    }
    const int32_t expected = count / NT_BLOCK;
    return nt_order_key(nt_bisect(work->spare, tiles, expected + expected / 8 + NT_BLOCK),
                        NT_LAST_TOKEN);
}

NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count) {
    if (count <= nt_block_count(&work->row) / 2) {
        return nt_guess_from_bounds(work, count);
    }
    return count <= work->row.vocab / 2 ? nt_guess_from_sample(work, view, count) : 0;
}

NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window) {
    const int32_t blocks = nt_pick_blocks(work, window);
    int32_t count = 0;
    for (int32_t first = 0; first < blocks; first += NT_BATCH_BLOCKS) {
        nt_batch batch;
        nt_open_batch(work, view, window, first, blocks, &batch);
        if (count + batch.tokens > NT_LIST_CAPACITY) {
            return count + batch.tokens;
        }
        nt_list_places(&batch);
        for (int32_t i = 0; i < batch.tokens; i++) {
            work->list.before[count++] = nt_batch_key(&batch, i);
        }
    }
    nt_sort(work->list.before, count, work->list.keys);
    return count;
}

#endif
