/* The tasks that visit every token of a window. The blocks that can reach it are queued first, so
 * that however few they are, all are fetched at once. Four workers take each. */
#ifndef NT_CUDA_SCAN_CUH
#define NT_CUDA_SCAN_CUH

#include "backends/cuda/open.cuh"
#include "backends/cuda/sweep.cuh"
#include "backends/cuda/weigh.cuh"

/* The first block of the worker's `index`-th quad in a round of the queue. */
NT_INLINE int32_t nt_quad_in_round(int32_t worker, int32_t index) {
    return (index * NT_WORKERS + worker) * NT_QUAD;
}

/* Which of the worker's blocks in the round from `base` are to be opened, a bit for each. */
NT_INLINE uint32_t nt_choose_blocks(const nt_work *work, int32_t worker, nt_task task,
                                    int32_t base) {
    const nt_orders *orders = &work->orders;
    const uint32_t *bounds = nt_bounds_of(work, orders->view);
    const int32_t blocks = nt_local_blocks(work);
    uint32_t chosen = 0;
    NT_NO_UNROLL
    for (int32_t index = 0; index < NT_QUEUED_QUADS; index++) {
        const int32_t local = base + nt_quad_in_round(worker, index);
        if (local >= blocks) {
            break;
        }
        uint32_t quad[NT_QUAD];
        uint32_t least = nt_bound_to_reach(orders->window, nt_global_block(local));
        nt_load_quad(work, bounds, local, quad);
        if (NT_RARELY(task == NT_TASK_RACE_CONTENDERS)) {
            const nt_race race = nt_row_race(&work->row, orders->draw);
            nt_quad_ceilings(&race, orders->window, nt_global_block(local), quad);
            least = orders->least_opened;
        }
        const uint32_t four = (quad[0] >= least ? 1U : 0U) | (quad[1] >= least ? 2U : 0U) |
                              (quad[2] >= least ? 4U : 0U) | (quad[3] >= least ? 8U : 0U);
        chosen |= four << (index * NT_QUAD);
    }
    return chosen;
}

/* Returns how many blocks all workers have queued. The group has emptied the queue for the first
 * round. */
NT_INLINE int32_t nt_queue_blocks(nt_work *work, int32_t worker, int32_t base, uint32_t chosen) {
    if (NT_RARELY(base > 0)) {
        nt_workers_sync();
        if (worker == 0) {
            work->queued = 0;
        }
        nt_workers_sync();
    }
    uint32_t at = chosen ? atomicAdd(&work->queued, (uint32_t)__popc(chosen)) : 0;
    for (; chosen; chosen &= chosen - 1) {
        const int32_t bit = nt_lowest_bit(chosen);
        work->queue[at++] = (uint16_t)(nt_quad_in_round(worker, bit >> 2) + (bit & 3));
    }
    nt_workers_sync();
    return (int32_t)work->queued;
}

/* The first token of the queue's `index`-th chunk. */
NT_INLINE int32_t nt_queued_chunk(const nt_work *work, int32_t base, int32_t index) {
    return nt_global_block(base + work->queue[index >> 2]) * NT_BLOCK + (index & 3) * NT_CHUNK;
}

/* An open chunk. */
typedef struct nt_opened {
    float values[NT_CHUNK];
    int32_t first;
    uint32_t inside;
} nt_opened;

NT_INLINE nt_key nt_next_key(nt_opened *chunk) {
    return nt_take_key(chunk->values, chunk->first, &chunk->inside);
}

NT_INLINE void nt_stage_chunk(nt_work *work, nt_opened *chunk) {
    uint32_t at = atomicAdd(&work->staged, (uint32_t)__popc(chunk->inside));
    while (chunk->inside && at < NT_LIST_CAPACITY) {
        work->list.before[at++] = nt_next_key(chunk);
    }
}

/* For a warp, which is much less code to wait for. */
NT_INLINE void nt_stage_block(nt_work *work, nt_view view, int32_t block) {
    const int32_t token = nt_lane_token(nt_worker(), block);
    const nt_key key =
        nt_key_in_window(work, view, work->orders.window, token, nt_fetch_logit(work, token));
    const uint32_t at = key ? atomicAdd(&work->staged, 1U) : NT_LIST_CAPACITY;
    if (at < NT_LIST_CAPACITY) {
        work->list.before[at] = key;
    }
}

NT_INLINE uint64_t nt_measure_chunk(nt_opened *chunk, nt_measure measure) {
    uint64_t sum = 0;
    if (measure.kind == NT_COUNT) {
        return (uint64_t)__popc(chunk->inside);
    }
    /* A warp takes as long as its busiest thread, so one that has many makes all go the unrolled
     * way. */
    if (measure.kind == NT_MASS && __any_sync(__activemask(), __popc(chunk->inside) > 3)) {
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            sum += nt_measure_of({NT_MASS, measure.top, measure.factor},
                                 chunk->inside >> i & 1U ? chunk->values[i] : -INFINITY);
        }
        return sum;
    }
    while (chunk->inside) {
        sum += nt_measure_of(measure, nt_key_value(nt_next_key(chunk)));
    }
    return sum;
}

NT_INLINE void nt_race_chunk(const nt_work *work, nt_opened *chunk, nt_record *best) {
    const nt_race race = nt_row_race(&work->row, work->orders.draw);
    const nt_block_noise noise = nt_noise_of_block(race.noise, chunk->first / NT_BLOCK);
    const float luck = -nt_log_chord(noise.least);
    const float to_beat = nt_order_value(work->orders.to_beat);
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        chunk->inside &=
            nt_score_ceiling(&race, chunk->values[i], luck) >= to_beat ? ~0U : ~(1U << i);
    }
    while (chunk->inside) {
        *best = nt_better(*best, nt_record_of(nt_enter(&race, nt_next_key(chunk), noise)));
    }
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

/* `seen` keeps the highest key, and the complement of the lowest. */
NT_INLINE void nt_track_ends(nt_key key, nt_record *seen) {
    seen->first = NT_MAX(seen->first, key);
    seen->second = NT_MAX(seen->second, ~key);
}

NT_INLINE void nt_bin_chunk(nt_work *work, nt_opened *chunk, nt_record *seen) {
    nt_histogram *histogram = &work->histogram;
    const nt_measure measure = work->orders.measure;
    const nt_binning *binning = &work->orders.binning;
    chunk->inside &= ~nt_values_reaching(chunk->values, chunk->first, binning->hole.low) |
                     nt_values_reaching(chunk->values, chunk->first, binning->hole.high + 1);
    while (chunk->inside) {
        const nt_key key = nt_next_key(chunk);
        const uint32_t bucket = binning->by_reach ? nt_bucket_of_value(binning, nt_key_value(key))
                                                  : nt_bucket_of_key(binning, key);
        atomicAdd(&histogram->counts[bucket], 1U);
        if (measure.kind != NT_COUNT) {
            nt_add_to_bucket(&histogram->measures[bucket],
                             nt_measure_of(measure, nt_key_value(key)));
        }
        nt_track_ends(key, seen);
    }
}

NT_INLINE void nt_visit_chunk(nt_work *work, nt_task task, nt_opened *chunk, nt_record *mine) {
    if (task == NT_TASK_GATHER) {
        nt_stage_chunk(work, chunk);
    } else if (task == NT_TASK_SUM) {
        mine->first += nt_measure_chunk(chunk, work->orders.measure);
    } else if (task == NT_TASK_RACE_CONTENDERS) {
        nt_race_chunk(work, chunk, mine);
    } else if (task == NT_TASK_HISTOGRAM) {
        nt_bin_chunk(work, chunk, mine);
    } else {
        while (chunk->inside) {
            nt_track_ends(nt_next_key(chunk), mine);
        }
    }
}

/* Whether a first round that queued this many blocks is better given up for a sweep. */
NT_INLINE bool nt_should_sweep(const nt_work *work, int32_t queued) {
    return queued > NT_WORKERS / NT_BLOCK_CHUNKS &&
           queued > NT_MIN(nt_local_blocks(work), NT_QUEUE_CAPACITY) / 4 && nt_can_sweep(work);
}

NT_INLINE void nt_visit_queue(nt_work *work, nt_task task, int32_t base, int32_t queued,
                              nt_record *mine) {
    const int32_t chunks = queued * NT_BLOCK_CHUNKS;
    NT_WORKERS_FOR(index, nt_worker(), chunks) {
        if (index + 2 * NT_WORKERS < chunks) {
            const int32_t ahead = nt_queued_chunk(work, base, index + 2 * NT_WORKERS);
            nt_prefetch((const char *)work->row.logits +
                        NT_MIN(ahead, work->row.vocab - 1) * nt_element_size(work->row.dtype));
        }
        nt_opened chunk;
        chunk.first = nt_queued_chunk(work, base, index);
        if (task == NT_TASK_WEIGH) {
            nt_weigh_chunk(work, chunk.first, mine);
            continue;
        }
        chunk.inside =
            nt_open_chunk(work, work->orders.view, work->orders.window, chunk.first, chunk.values);
        if (chunk.inside) {
            nt_visit_chunk(work, task, &chunk, mine);
        }
    }
}

/* Queues the round's blocks, and returns how many there are. */
NT_INLINE int32_t nt_queue_round(nt_work *work, nt_task task, int32_t base) {
    const int32_t worker = nt_worker();
    return nt_queue_blocks(work, worker, base, nt_choose_blocks(work, worker, task, base));
}

NT_OUTLINE void nt_stage_queue(int32_t base, int32_t queued) {
    nt_visit_queue(nt_shared_work, NT_TASK_GATHER, base, queued, NULL);
}

/* Puts the keys of the orders' window in list.before, as far as they fit. `view` is the orders'. */
NT_INLINE void nt_stage_window(nt_work *work, nt_view view) {
    NT_NO_UNROLL
    for (int32_t base = 0; base < nt_local_blocks(work); base += NT_QUEUE_CAPACITY) {
        const int32_t queued = nt_queue_round(work, NT_TASK_GATHER, base);
        const int32_t place = nt_worker() >> 5;
        if (queued > NT_WORKER_WARPS) {
            nt_stage_queue(base, queued);
        } else if (place < queued) {
            nt_stage_block(work, view, nt_global_block(base + work->queue[place]));
        }
    }
}

/* Any other task that visits every token of the window. Each has its own short copy of the loop. */
template <nt_task TASK> NT_INLINE void nt_visit_window(nt_work *work) {
    nt_record mine = {};
    NT_WORKERS_FOR(i, nt_worker(), TASK == NT_TASK_HISTOGRAM ? NT_BUCKETS : 0) {
        work->histogram.counts[i] = 0;
        work->histogram.measures[i] = 0;
    }
    NT_NO_UNROLL
    for (int32_t base = 0; base < nt_local_blocks(work); base += NT_QUEUE_CAPACITY) {
        const int32_t queued = nt_queue_round(work, TASK, base);
        if (TASK == NT_TASK_SUM && base == 0 && nt_should_sweep(work, queued)) {
            mine.first = nt_sweep(work);
            break;
        }
        nt_visit_queue(work, TASK, base, queued, &mine);
    }
    nt_hand_in(work, nt_worker(), mine, nt_rule_of(TASK));
}

template <nt_task TASK> NT_OUTLINE void nt_scan(void) {
    nt_visit_window<TASK>(nt_shared_work);
}

#endif
