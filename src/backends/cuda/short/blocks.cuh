/* How the short kernel shares out a row's blocks, bounds them, and finds those worth opening.
 *
 * Real models crowd their likely tokens into the low ids. So a row is dealt to the cluster a quad
 * of blocks at a time, and each thread block numbers its own from 0; those numbers are `local`. */
#ifndef NT_CUDA_SHORT_BLOCKS_CUH
#define NT_CUDA_SHORT_BLOCKS_CUH

#include "backends/cuda/early.cuh"
#include "backends/cuda/fast_path.cuh"

/* The row's blocks fall into this many sets, whatever the cluster's size. Every thread block learns
 * the *top* of each: its highest nt_block_key. */
#define NT_TOPS (NT_MAX_CLUSTER_SIZE * NT_WORKER_WARPS)
#define NT_LANE_TOPS NT_CEIL_DIV(NT_TOPS, NT_WARP)

/* Where the tops arrive. */
NT_INLINE nt_key *nt_tops(nt_work *work) {
    return work->histogram.measures;
}

/* What every worker knows alike. The summary holds the bounds, and then a race's ceilings. */
typedef struct nt_progress {
    int32_t blocks;  /* the thread block's own, of which the last few may lie past the row */
    uint32_t turn;   /* how many exchanges there have been */
    uint32_t queued; /* the work's count, which only grows */
} nt_progress;

NT_INLINE int32_t nt_dealt_block(int32_t local) {
    return (local & -NT_QUAD) * nt_cluster_size() + nt_cluster_rank() * NT_QUAD +
           (local & (NT_QUAD - 1));
}

NT_INLINE nt_key nt_key_of_local(uint32_t bound, int32_t local) {
    const int32_t token = nt_dealt_block(local) * NT_BLOCK;
    return token <= NT_LAST_TOKEN ? nt_order_key(bound, token) : 0;
}

template <int DTYPE> NT_INLINE uint32_t nt_bound_of(nt_chunk<DTYPE> *chunks) {
    NT_UNROLL
    for (int32_t i = chunks->WORDS; i < NT_BLOCK_CHUNKS * chunks->WORDS; i++) {
        uint32_t *most = &chunks->words[i % chunks->WORDS];
        *most = nt_max_words<DTYPE>(*most, chunks[i / chunks->WORDS].words[i % chunks->WORDS]);
    }
    return nt_order(nt_chunk_max(chunks[0]));
}

/* Bounds the blocks, one a worker at a time, and gives the worker's top. */
template <int DTYPE, bool WHOLE_CHUNKS>
NT_INLINE nt_key nt_bound_blocks_as(const nt_pass *pass, int32_t blocks) {
    const int32_t worker = nt_worker();
    const int32_t quad = (worker & (NT_WARP - 1)) / NT_QUAD * NT_WORKER_WARPS + (worker >> 5);
    nt_key top = 0;
    NT_WORKERS_FOR(local, quad * NT_QUAD + worker % NT_QUAD, blocks) {
        const int32_t first = nt_dealt_block(local) * NT_BLOCK;
        nt_chunk<DTYPE> chunks[NT_BLOCK_CHUNKS];
        if (WHOLE_CHUNKS) {
            nt_load_whole_chunks<DTYPE, NT_BLOCK_CHUNKS>(pass->logits, pass->vocab, first, NT_CHUNK,
                                                         chunks);
        } else {
            nt_load_chunks<DTYPE, NT_BLOCK_CHUNKS>(pass->logits, pass->vocab, first, NT_CHUNK,
                                                   first + NT_BLOCK <= pass->vocab, chunks);
        }
        if (pass->mask) {
            const uint32_t word = nt_pass_word(pass, first / NT_BLOCK);
            NT_UNROLL
            for (int32_t j = 0; j < NT_BLOCK_CHUNKS; j++) {
                nt_chunk_keep(&chunks[j], word >> (j * NT_CHUNK));
            }
        }
        const uint32_t bound = nt_bound_of(chunks);
        nt_summary[local] = bound;
        top = NT_MAX(top, nt_key_of_local(bound, local));
    }
    return top;
}

template <int DTYPE> NT_OUTLINE nt_key nt_bound_any_blocks(nt_pass pass, int32_t blocks) {
    return nt_bound_blocks_as<DTYPE, false>(&pass, blocks);
}

/* This needs no slot. Engines' logits are mostly bf16, so that is inline. */
NT_INLINE nt_key nt_bound_blocks(const nt_job *job, int32_t blocks) {
    const nt_at at = nt_row_at(blockIdx.x, 0);
    const nt_pass pass = {nt_entry(&job->logits, at),
                          nt_early_mask(job, at),
                          NULL,
                          job->mask.width,
                          job->vocab,
                          NT_WISH_NOTHING,
                          0.0F,
                          -1,
                          0.0F};
    const int32_t dtype = job->logits.dtype;
    nt_await_earlier_kernel();
    return NT_RARELY(dtype != NEXTOK_BF16 || !nt_has_whole_chunks(pass.logits, pass.vocab))
               ? NT_WITH_DTYPE(dtype, nt_bound_any_blocks, pass, blocks)
               : nt_bound_blocks_as<NEXTOK_BF16, true>(&pass, blocks);
}

/* The first exchange. A warp has as many sets as make NT_TOPS in all. */
NT_INLINE void nt_share_tops(nt_work *work, nt_key top) {
    const int32_t worker = nt_worker();
    const int32_t sets = NT_MAX_CLUSTER_SIZE >> nt_cluster_log2();
    NT_NO_UNROLL
    for (int32_t distance = NT_WARP / 2; distance >= sets; distance /= 2) {
        const nt_key other = __shfl_xor_sync(NT_ALL_LANES, top, distance);
        top = NT_MAX(top, other);
    }
    const int32_t lane = worker & (NT_WARP - 1);
    const int32_t set = ((lane & (sets - 1)) * NT_WORKER_WARPS + (worker >> 5)) * nt_cluster_size();
    if (lane < NT_MAX_CLUSTER_SIZE) {
        nt_send_long(0, &nt_tops(work)[set + nt_cluster_rank()],
                     (lane << nt_cluster_log2()) / NT_MAX_CLUSTER_SIZE, top);
    }
}

/* The group's part of that exchange. No thread block gets past it, and so none appends, before all
 * have read the slot's state. */
NT_INLINE void nt_expect_tops(void) {
    nt_post(0, {}, NT_TOPS * sizeof(nt_key));
}

/* The lane's i-th of the tops, or 0. */
NT_INLINE nt_key nt_lane_top(nt_work *work, int32_t i) {
    const int32_t set = i * NT_WARP + nt_lane();
    return set < NT_TOPS ? nt_tops(work)[set] : 0;
}

/* Waits for the tops, and gives the highest. */
NT_INLINE nt_key nt_receive_tops(nt_work *work) {
    nt_key highest = 0;
    nt_receive(0);
    NT_UNROLL
    for (int32_t i = 0; i < NT_LANE_TOPS; i++) {
        highest = max(highest, nt_lane_top(work, i));
    }
    return nt_warp_max(highest);
}

/* Brings positive biases into the bounds. The tops stay as they are. */
NT_INLINE void nt_raise_dealt_bounds(const nt_row *row, nt_view view) {
    NT_WORKERS_FOR(place, nt_worker(), row->state.rules.bias_count) {
        float bound = 0.0F;
        const int32_t token = nt_raise_by_bias(row, view, place, &bound);
        const int32_t quad = token / (NT_QUAD * NT_BLOCK);
        if (token >= 0 && (quad & (nt_cluster_size() - 1)) == nt_cluster_rank()) {
            const int32_t local =
                (quad >> nt_cluster_log2()) * NT_QUAD + token / NT_BLOCK % NT_QUAD;
            atomicMax(&nt_summary[local], nt_order(bound));
        }
    }
    nt_workers_sync();
}

/* The first of the blocks that a worker looks at. Neighbours go to different warps. */
NT_INLINE int32_t nt_first_local(int32_t worker) {
    return (worker & (NT_WARP - 1)) * NT_WORKER_WARPS + (worker >> 5);
}

/* Queues the blocks whose key by these bounds or ceilings reaches `low`, and counts them. */
NT_INLINE int32_t nt_queue_reaching(nt_work *work, nt_progress *progress, const uint32_t *values,
                                    nt_key low) {
    const uint32_t before = progress->queued;
    NT_WORKERS_FOR(local, nt_first_local(nt_worker()), progress->blocks) {
        if (nt_key_of_local(values[local], local) >= low) {
            work->queue[atomicInc(&work->queued, UINT32_MAX) - before] = (uint16_t)local;
        }
    }
    nt_workers_sync();
    progress->queued = work->queued;
    return (int32_t)(progress->queued - before);
}

/* Combines the records of all the cluster's workers, for each of them. */
NT_INLINE nt_record nt_combine_workers(nt_work *work, uint32_t turn, nt_record mine, nt_rule rule) {
    nt_hand_in(work, nt_worker(), mine, rule);
    nt_workers_sync();
    if (nt_worker() < NT_WARP) {
        nt_post(turn, nt_combine_array(work->of_warps, NT_WORKER_WARPS, rule), 0);
    }
    return nt_combine_array(nt_receive(turn), nt_cluster_size(), rule);
}

#endif
