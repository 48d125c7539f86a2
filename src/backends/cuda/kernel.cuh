/* How the step's kernel and the shard's set up a thread block, and leave it. */
#ifndef NT_CUDA_KERNEL_CUH
#define NT_CUDA_KERNEL_CUH

#include "backends/cuda/fast_path.cuh"

/* Starts to fetch this group's first `tiles` tiles of a row into L2, but for their unaligned ends.
 */
NT_INLINE void nt_prefetch_tiles(const nt_job *job, const char *logits, int32_t tiles) {
#if NT_HAS_CLUSTERS
    const int32_t size = nt_element_size(job->logits.dtype);
    NT_GROUP_FOR(tile, tiles) {
        const int32_t token = nt_global_block(tile * NT_BLOCK) * NT_BLOCK;
        const uint64_t start = ((uint64_t)logits + (uint64_t)(token * size) + 15) & ~(uint64_t)15;
        const int32_t bytes = (NT_MIN(NT_TILE * size, (job->vocab - token) * size - 16)) & -16;
        if (bytes > 0) {
            nt_prefetch_bytes((const void *)start, (uint32_t)bytes);
        }
    }
#else
    (void)job;
    (void)logits;
    (void)tiles;
#endif
}

NT_INLINE int32_t nt_own_tiles(const nt_job *job) {
    const int32_t tiles = NT_CEIL_DIV(job->vocab, NT_TILE);
    return (tiles - nt_cluster_rank() + nt_cluster_size() - 1) >> nt_cluster_log2();
}

/* A request's rows run one after another, so the next is fetched while this one is decided. With a
 * group a request, other requests fill those gaps, and the rows would not fit in L2. */
NT_INLINE void nt_expect_logits(const nt_job *job, nt_at source) {
    if (nt_cluster_size() > 1) {
        nt_prefetch_tiles(job, nt_entry(&job->logits, source), nt_own_tiles(job));
    }
}

NT_OUTLINE bool nt_shares_with_appender(const nt_job *job, int32_t request, int64_t id) {
    bool repeated = false;
    NT_GROUP_FOR(other, job->requests) {
        if (other != request && nt_integer(&job->slot_ids, nt_row_at(other, 0)) == id) {
            repeated |= nt_row_appends(job, nt_row_at(other, 0)) ||
                        nt_row_appends(job, nt_row_at(request, 0));
        }
    }
    return nt_group_any(repeated);
}

#define NT_IDS_AT_ONCE (NT_ONLY_COMMON_ROWS ? 2 : 8) /* the short kernel has few rows */

/* Every group scans the call's slots for its own. Claiming a slot with an atomic would be a race.
 */
NT_INLINE bool nt_is_repeated(const nt_job *job, int32_t request, int64_t id) {
    if (!job->may_append || job->requests == 1) {
        return false;
    }
    const char *entry = nt_entry(&job->slot_ids, nt_row_at(nt_group_rank(), 0));
    int32_t sharers = 0; /* at least those rows: the low word of an id is enough to rule most out */
    NT_NO_UNROLL
    for (int32_t left = job->requests - nt_group_rank(); left > 0;
         left -= NT_IDS_AT_ONCE * NT_GROUP_SIZE) {
        int32_t words[NT_IDS_AT_ONCE] = {0};
        NT_UNROLL
        for (int32_t i = 0; i < NT_IDS_AT_ONCE;
             i++, entry += NT_GROUP_SIZE * job->slot_ids.outer_stride) {
            words[i] = i * NT_GROUP_SIZE < left ? *(const int32_t *)entry : 0;
        }
        NT_UNROLL
        for (int32_t i = 0; i < NT_IDS_AT_ONCE; i++) {
            sharers += i * NT_GROUP_SIZE < left && words[i] == (int32_t)id;
        }
    }
    return NT_RARELY(__reduce_add_sync(NT_ALL_LANES, sharers) > 1) &&
           nt_shares_with_appender(job, request, id);
}

/* For the workers, while the group sets up. Lanes that read different constants take turns, so each
 * warp copies a few. */
NT_INLINE void nt_copy_job(nt_work *work, const nt_job *job) {
    const int32_t words = sizeof *job / sizeof(uint64_t);
    const int32_t of_warp = NT_CEIL_DIV(words, NT_WORKER_WARPS);
    const int32_t worker = nt_worker();
    const int32_t i = (worker >> 5) * of_warp + worker % NT_WARP;
    if (worker % NT_WARP < of_warp && i < words) {
        ((uint64_t *)&work->job)[i] = ((const uint64_t *)job)[i];
    }
}

NT_INLINE void nt_dismiss_workers(nt_work *work) {
    nt_order_task(work, NT_TASK_LEAVE);
}

/* Sends all warps but the first to serve it, and tells them, once they are dismissed, to leave. */
NT_INLINE bool nt_serves_as_worker(nt_work *work, const nt_job *job) {
    /* The shuffle shows the compiler that a warp goes one way as a whole. */
    const bool is_worker = __shfl_sync(NT_ALL_LANES, threadIdx.x, 0) >= NT_GROUP_SIZE;
    if (is_worker) {
        nt_copy_job(work, job);
        nt_block_sync();
        nt_serve(work, job->logits.dtype);
    }
    return is_worker;
}

/* For the first warp. The workers then wait for its orders. */
NT_INLINE void nt_set_up_work(nt_work *work, const nt_job *job, const nt_launch_plan *plan) {
    if (nt_group_leader()) {
        work->layout = plan->layout;
        work->tiles = nt_own_tiles(job);
        work->streaming = plan->streams_early;
        work->cancelled = 0;
        nt_mail.turn = 0;
        nt_mail.found = 0;
    }
    nt_block_sync();
}

/* The row that the block's cluster takes. */
NT_INLINE nt_at nt_own_row(const nt_launch_plan *plan) {
    const int32_t unit = (int32_t)blockIdx.x;
    return NT_RARELY(plan->inner > 1) ? nt_row_at(unit / plan->inner, unit % plan->inner)
                                      : nt_row_at(unit, 0);
}

/* Reads the request's slot, and gives its id. Little comes before the first load, which would
 * otherwise queue behind the pass's. */
NT_INLINE int64_t nt_fetch_slot(nt_work *work, const nt_job *job, int32_t request) {
    const nt_at at = nt_row_at(request, 0);
    nt_await_earlier_kernel();
    const int64_t id = job->form.has_slots ? nt_integer(&job->slot_ids, at) : -1;
    nt_admit_next_kernel();
    nt_fetch_state(job, id, &work->row);
    return id;
}

#endif
