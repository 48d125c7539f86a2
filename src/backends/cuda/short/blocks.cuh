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

/* Lane l of four takes chunk l of each of their quad's blocks. These stay in the caches, since the
 * rows are few and will be read again. */
template <int DTYPE, bool WHOLE_CHUNKS>
NT_INLINE void nt_load_quad_chunks(const nt_pass *pass, int32_t block, nt_chunk<DTYPE> *chunks) {
    const int32_t start = (block & -NT_QUAD) * NT_BLOCK;
    const int32_t first = start + (block & (NT_QUAD - 1)) * NT_CHUNK;
    if (WHOLE_CHUNKS) {
        nt_load_whole_chunks<DTYPE, NT_QUAD>(pass->logits, pass->vocab, first, NT_BLOCK, chunks,
                                             false);
    } else {
        nt_load_chunks<DTYPE, NT_QUAD>(pass->logits, pass->vocab, first, NT_BLOCK,
                                       start + NT_QUAD * NT_BLOCK <= pass->vocab, chunks, false);
    }
}

/* Bounds the blocks, one a worker at a time, and gives the worker's top. Whole warps take each
 * turn, since the lanes of a quad trade maxima; those past the last block are past the row too. */
template <int DTYPE, bool WHOLE_CHUNKS>
NT_INLINE nt_key nt_bound_blocks_as(const nt_pass *pass, int32_t blocks) {
    const int32_t lane = nt_worker() & (NT_WARP - 1);
    int32_t local =
        (lane / NT_QUAD * NT_WORKER_WARPS + (nt_worker() >> 5)) * NT_QUAD + lane % NT_QUAD;
    nt_key top = 0;
    NT_NO_UNROLL
    for (int32_t left = blocks; left > 0; left -= NT_WORKERS, local += NT_WORKERS) {
        nt_chunk<DTYPE> chunks[NT_QUAD];
        nt_load_quad_chunks<DTYPE, WHOLE_CHUNKS>(pass, nt_dealt_block(local), chunks);
        if (pass->mask) {
            const uint32_t own_word = nt_pass_word(pass, nt_dealt_block(local));
            NT_UNROLL
            for (int32_t j = 0; j < NT_QUAD; j++) {
                const uint32_t word = __shfl_sync(NT_ALL_LANES, own_word, j, NT_QUAD);
                nt_chunk_keep(&chunks[j], word >> (lane % NT_QUAD * NT_CHUNK));
            }
        }
        const uint32_t bound = nt_bound_tile(chunks, lane);
        if (local < blocks) {
            nt_summary[local] = bound;
            top = NT_MAX(top, nt_key_of_local(bound, local));
        }
    }
    return top;
}

template <int DTYPE> NT_OUTLINE nt_key nt_bound_any_blocks(nt_pass pass, int32_t blocks) {
    return nt_bound_blocks_as<DTYPE, false>(&pass, blocks);
}

/* Engines' logits are mostly bf16, so that is inline. */
NT_INLINE nt_key nt_bound_blocks(const nt_pass *pass, int32_t dtype, int32_t blocks) {
    return NT_RARELY(dtype != NEXTOK_BF16 || !nt_has_whole_chunks(pass->logits, pass->vocab))
               ? NT_WITH_DTYPE(dtype, nt_bound_any_blocks, *pass, blocks)
               : nt_bound_blocks_as<NEXTOK_BF16, true>(pass, blocks);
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

/* The first token before any edit, given the highest of the tops; 0 if a logit is not finite. */
NT_INLINE nt_key nt_open_top(const nt_pass *pass, int32_t dtype, nt_key top) {
    if (NT_RARELY(!(fabsf(nt_key_value(top)) < INFINITY))) {
        return 0;
    }
    const int32_t token = min(nt_key_token(top) + nt_lane(), pass->vocab - 1);
    const bool is_top = (nt_load_element(pass->logits, dtype, token) == nt_key_value(top)) &
                        nt_pass_word(pass, nt_block_of(token)) >> (token % NT_BLOCK);
    return top - (nt_key)nt_lowest_bit(__ballot_sync(NT_ALL_LANES, is_top));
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

/* Combines the records of all the cluster's workers, for each of them. One copy of the code serves
 * the warp, then the thread block in its first warp, and then the cluster. The workers must meet at
 * a barrier between two of these, since both pass through the same records. */
NT_INLINE nt_record nt_combine_workers(nt_work *work, uint32_t turn, nt_record mine, nt_rule rule) {
    enum { OF_WARP, OF_CTA, OF_CLUSTER } level = OF_WARP;
    const nt_record nothing = {};
    NT_NO_UNROLL
    for (;;) {
        mine = nt_warp_combine(mine, rule);
        if (level == OF_CLUSTER) {
            return mine;
        }
        if (level == OF_WARP) {
            nt_hand_in_for_warp(work, nt_worker(), mine);
            nt_workers_sync();
        } else {
            nt_post(turn, mine, 0);
        }
        level = level == OF_WARP && nt_worker() < NT_WARP ? OF_CTA : OF_CLUSTER;
        const nt_record *records = level == OF_CTA ? work->of_warps : nt_receive(turn);
        const int32_t count = level == OF_CTA ? NT_WORKER_WARPS : nt_cluster_size();
        mine = nt_lane() < count ? records[nt_lane()] : nothing;
    }
}

#endif
