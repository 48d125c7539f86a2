/* The workers' loop, and their remaining tasks. */
#ifndef NT_CUDA_WORKERS_CUH
#define NT_CUDA_WORKERS_CUH

#include "backends/cuda/shortlist.cuh"
#include "backends/cuda/stream.cuh"

/* Sends each block its share of the buckets, in which the blocks' entries for a bucket are
 * adjacent. */
NT_INLINE void nt_spread_histogram(nt_work *work, int32_t worker) {
    const int32_t share = NT_BUCKETS >> nt_cluster_log2();
    NT_WORKERS_FOR(bucket, worker, NT_BUCKETS) {
        const int32_t cta = bucket >> (NT_BUCKET_BITS - nt_cluster_log2());
        const int32_t item = (bucket & (share - 1)) * nt_cluster_size() + nt_cluster_rank();
        nt_send_long(nt_mail.turn, &work->shares.measures[item], cta,
                     work->histogram.measures[bucket]);
        nt_send_word(nt_mail.turn, &work->shares.counts[item], cta, work->histogram.counts[bucket]);
    }
}

/* Each block adds up its share, a lane for each block's entry, and sends all the sums. */
NT_INLINE void nt_merge_histograms(nt_work *work, int32_t worker) {
    const int32_t ctas = nt_cluster_size();
    const int32_t cta = worker & (ctas - 1);
    NT_WORKERS_FOR(item, worker, NT_BUCKETS) {
        const int32_t bucket = (nt_cluster_rank() * NT_BUCKETS + item) >> nt_cluster_log2();
        uint64_t measure = work->shares.measures[item];
        uint32_t count = work->shares.counts[item];
        NT_NO_UNROLL
        for (int32_t distance = 1; distance < ctas; distance *= 2) {
            measure += __shfl_xor_sync(NT_ALL_LANES, measure, distance);
            count += __shfl_xor_sync(NT_ALL_LANES, count, distance);
        }
        nt_send_long(nt_mail.turn, &work->histogram.measures[bucket], cta, measure);
        nt_send_word(nt_mail.turn, &work->histogram.counts[bucket], cta, count);
    }
}

/* A division is long, so there is one copy of it, and the values rotate past that. */
NT_INLINE void nt_render_chunk(nt_rendering rendering, uint32_t inside, float *values) {
    const float blank = nt_rendered(rendering, -INFINITY);
    const bool as_they_are = !rendering.probabilities && rendering.softmax.temperature == 1.0F;
    NT_NO_UNROLL
    for (int32_t turn = 0; inside && !as_they_are && turn < NT_CHUNK; turn++) {
        const float rendered = inside >> turn & 1U ? nt_rendered(rendering, values[0]) : blank;
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            values[i] = i + 1 < NT_CHUNK ? values[i + 1] : rendered;
        }
    }
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        values[i] = inside >> i & 1U ? values[i] + 0.0F : blank;
    }
}

/* Writes the block's own part of a row of values or of a mask. Chunks with too low a bound are not
 * read. */
NT_OUTLINE void nt_write(void) {
    const nt_work *work = nt_shared_work;
    const nt_orders *orders = &work->orders;
    NT_WORKERS_FOR(index, nt_worker(), nt_local_blocks(work) * NT_BLOCK_CHUNKS) {
        const int32_t block = nt_global_block(index >> 2);
        const int32_t first = block * NT_BLOCK + (index & 3) * NT_CHUNK;
        const uint32_t bound = nt_bounds_of(work, orders->view)[index >> 2 >> work->layout.shift];
        float values[NT_CHUNK] = {0.0F};
        uint32_t inside = 0;
        if (bound >= nt_bound_to_reach(orders->window, block)) {
            inside = nt_open_chunk(work, orders->view, orders->window, first, values);
        }
        if (orders->output_dtype == NEXTOK_U32) {
            if (block * NT_BLOCK < work->row.vocab) {
                ((uint8_t *)orders->output)[first >> 3] = (uint8_t)inside;
            }
            continue;
        }
        nt_render_chunk(orders->rendering, inside, values);
        NT_WITH_DTYPE(orders->output_dtype, nt_store_values, orders->output, work->row.vocab, first,
                      values);
    }
}

NT_OUTLINE nt_best_blocks nt_run_any_race(nt_best_blocks top) {
    nt_work *work = nt_shared_work;
    nt_race_best_blocks(work, work->orders.view, work->orders.draw, &top);
    return top;
}

NT_OUTLINE void nt_do_rare_task(nt_task task) {
    nt_work *work = nt_shared_work;
    if (task == NT_TASK_OPEN_BEST_BLOCKS) {
        nt_hand_in(work, nt_worker(), nt_open_best_blocks(work, nt_worker()), NT_MAX_FIRST);
    } else if (task == NT_TASK_RACE_LIST) {
        const nt_record mine =
            nt_race_list(work, nt_worker(), work->orders.count, work->orders.draw);
        nt_hand_in(work, nt_worker(), mine, NT_BEST_ENTRANT);
    } else if (task == NT_TASK_GUESS) {
        const bool few = work->orders.count <= NT_FEW_BINS / 2;
        nt_guess(work, nt_worker(), few ? NT_FEW_BINS : NT_MAX_BINS);
        nt_count_exchanges(NT_GUESS_EXCHANGES);
    } else if (task == NT_TASK_GATHER) {
        nt_list_window(work, work->orders.view, 0);
    } else if (task == NT_TASK_REPAIR) {
        nt_repair_bounds(work, nt_worker());
    } else if (task == NT_TASK_RAISE) {
        nt_raise_bounds(work, nt_worker());
    } else if (task == NT_TASK_SPREAD_HISTOGRAM) {
        nt_spread_histogram(work, nt_worker());
    } else if (task == NT_TASK_MERGE_HISTOGRAMS) {
        nt_merge_histograms(work, nt_worker());
    } else {
        const uint32_t edits =
            nt_scan_repeats(&work->repeat_scan, nt_cluster_rank() * NT_WORKERS + nt_worker(),
                            work->orders.count * NT_WORKERS);
        nt_hand_in(work, nt_worker(), {edits, 0, 0, 0, 0}, NT_ADD_FIRST);
    }
}

/* Calls are made from here, where nothing is live, so that each task has all the registers. */
NT_INLINE void nt_call_task(nt_task task) {
    if (task == NT_TASK_SUM) {
        nt_scan<NT_TASK_SUM>();
    } else if (task == NT_TASK_FIND_ENDS) {
        nt_scan<NT_TASK_FIND_ENDS>();
    } else if (task == NT_TASK_RACE_CONTENDERS) {
        nt_scan<NT_TASK_RACE_CONTENDERS>();
    } else if (task == NT_TASK_HISTOGRAM) {
        nt_scan<NT_TASK_HISTOGRAM>();
    } else if (task == NT_TASK_WRITE) {
        nt_write();
    } else {
        nt_do_rare_task(task);
    }
}

NT_INLINE void nt_weigh_window(nt_work *work) {
    if (nt_weighs_whole_row(work)) {
        nt_weigh_whole_row(work);
    } else {
        nt_visit_window<NT_TASK_WEIGH>(work);
    }
}

/* Only the fast path's tasks are inline, which keeps the code of a common step short and close. */
NT_INLINE void nt_serve(nt_work *work, int32_t dtype) {
    nt_best_blocks top = {}; /* cleared after other tasks, so that it takes no register in them */
    for (;;) {
        nt_block_sync();
        /* Tests for equality would become a jump table, which is slower to go through. */
        const nt_task task = work->orders.task;
        if (task > NT_TASK_ANY_RACE) {
            nt_call_task(task);
            top = {};
        } else if (task > NT_TASK_LEAVE) {
            top = nt_run_any_race(top);
        } else if (task > NT_TASK_WEIGH) {
            return;
        } else if (task > NT_TASK_SHORTLIST) {
            nt_weigh_window(work);
            top = {};
        } else if (task > NT_TASK_PLAIN_RACE) {
            nt_shortlist(work);
            top = {};
        } else if (task > NT_TASK_STREAM) {
            nt_race_best_blocks(work, nt_common_view(work->orders.view), NT_DRAW_PLAIN, &top);
        } else {
            nt_stream(work, dtype);
            top = {};
        }
        nt_block_sync();
    }
}

#endif
