/* The primitive that fills a histogram. */
#ifndef NT_CPU_HISTOGRAM_H
#define NT_CPU_HISTOGRAM_H

#include "backends/cpu/batch.h"
#include "backends/cpu/measure.h"

/* These two give each of the batch's tokens its bucket, and pack the batch. */
NT_INLINE void nt_bin_by_key(nt_batch *batch, nt_binning binning, uint32_t *buckets,
                             nt_window *seen) {
    nt_window ends = *seen;
    for (int32_t i = 0; i < batch->tokens; i++) {
        const nt_key key = nt_batch_key(batch, i);
        buckets[i] = nt_bucket_of_key(&binning, key);
        ends.low = NT_MIN(ends.low, key);
        ends.high = NT_MAX(ends.high, key);
    }
    *seen = ends;
    nt_pack_batch(batch);
}

NT_INLINE void nt_bin_by_reach(nt_batch *batch, nt_binning binning, uint32_t *restrict buckets) {
    const float *values = (const float *)batch->lanes;
    const int32_t blocks = nt_pack_batch(batch);
    for (int32_t i = 0; i < blocks * NT_BLOCK; i++) {
        buckets[i] = nt_bucket_of_value(&binning, values[i]);
    }
}

/* Adds each token of a packed batch to its bucket. */
NT_INLINE void nt_add_to_buckets(nt_batch *batch, const uint32_t *buckets, nt_measure measure,
                                 nt_histogram *histogram) {
    const int32_t tokens = batch->tokens;
    for (int32_t i = 0; i < tokens; i++) {
        histogram->counts[buckets[i]]++;
    }
    if (measure.kind == NT_COUNT) {
        return;
    }
    for (int32_t i = 0; i < NT_CEIL_DIV(tokens, NT_BLOCK); i++) {
        nt_lanes_measure(&batch->lanes[i], measure, &batch->lanes[i]);
    }
    for (int32_t i = 0; i < tokens; i++) {
        histogram->measures[buckets[i]] += nt_round(*nt_value_at(batch->lanes, i));
    }
}

NT_OUTLINE void nt_bin_window(nt_work *work, nt_view view, nt_window window, nt_measure measure,
                              const nt_binning *binning, nt_window *seen) {
    const int32_t blocks = window.low <= window.high ? nt_pick_blocks(work, window) : 0;
    for (int32_t first = 0; first < blocks; first += NT_BATCH_BLOCKS) {
        nt_batch batch;
        uint32_t buckets[NT_BATCH_BLOCKS * NT_BLOCK];
        nt_open_batch(work, view, window, first, blocks, &batch);
        nt_list_places(&batch);
        if (binning->by_reach) {
            nt_bin_by_reach(&batch, *binning, buckets);
        } else {
            nt_bin_by_key(&batch, *binning, buckets, seen);
        }
        nt_add_to_buckets(&batch, buckets, measure, &work->histogram);
    }
}

NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure, const nt_binning *binning) {
    const nt_window after = {window.low, NT_MIN(window.high, binning->hole.low - 1)};
    nt_window seen = {window.high, window.low};
    memset(&work->histogram, 0, sizeof work->histogram);
    nt_bin_window(work, view, nt_window_before(window, binning->hole.high), measure, binning,
                  &seen);
    nt_bin_window(work, view, after, measure, binning, &seen);
    return seen;
}

#endif
