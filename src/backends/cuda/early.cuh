/* What a kernel that decides whole rows reads, or starts to fetch, before its row is set up. */
#ifndef NT_CUDA_EARLY_CUH
#define NT_CUDA_EARLY_CUH

#include "primitives/backend.h"

/* The row's mask, or NULL. An index that is out of range fails the row later. */
NT_INLINE const uint32_t *nt_early_mask(const nt_job *job, nt_form form, nt_at at) {
    if (!nt_given(&job->mask)) {
        return NULL;
    }
    if (form.has_row_arrays && nt_given(&job->mask_rows)) {
        nt_await_earlier_kernel();
        const int64_t index = nt_integer(&job->mask_rows, at);
        if (index < 0 || index >= job->mask_count) {
            return NULL;
        }
        at = nt_row_at(index, 0);
    }
    return (const uint32_t *)nt_entry(&job->mask, at);
}

#define NT_CACHE_LINE 128
#define NT_LINES_OF_STATE NT_CEIL_DIV((uint32_t)sizeof(nt_state), NT_CACHE_LINE)
#define NT_MOST_PREFETCHED_SLOTS 1024U

/* The leader reads these one after another, so each would take its own trip to memory. */
NT_INLINE void nt_prefetch_row_arrays(const nt_job *job, nt_at at) {
    const nt_column *columns[] = {&job->positions, &job->append, &job->outputs.logprobs_counts};
    NT_UNROLL
    for (const nt_column *column : columns) {
        if (column->data) {
            nt_prefetch(nt_entry(column, at));
        }
    }
}

/* A slot's id and then its state would be two trips to memory. A line a thread covers all the
 * states of most samplers. */
NT_INLINE void nt_prefetch_slots(const nt_job *job) {
    const uint32_t thread = (blockIdx.x * gridDim.y + blockIdx.y) * NT_THREADS + threadIdx.x;
    if (thread < min((uint32_t)job->slots.count, NT_MOST_PREFETCHED_SLOTS) * NT_LINES_OF_STATE) {
        nt_prefetch((const char *)job->slots.states + thread * NT_CACHE_LINE);
    }
    if (threadIdx.x == 0 && blockIdx.x < (uint32_t)job->requests && job->slot_ids.data) {
        nt_prefetch(nt_entry(&job->slot_ids, nt_row_at(blockIdx.x, 0)));
    }
}

/* A row's edits look up its token table after the pass, each in two trips to memory. Where there
 * are few rows, it is cheaper to fetch all of it meanwhile, and the first biases. */
#define NT_MOST_PREFETCHED_TABLES 32
#define NT_MOST_PREFETCHED_ENTRIES 32768U

NT_INLINE void nt_prefetch_token_table(const nt_state *state) {
    const nt_body *body = &state->body;
    /* A stopped slot's body may have been freed. */
    if (state->rules.editing.edits && state->phase == NT_RUNNING &&
        gridDim.x <= NT_MOST_PREFETCHED_TABLES && nt_group_leader()) {
        const uint32_t entries = min(state->table_capacity, NT_MOST_PREFETCHED_ENTRIES);
        const uint32_t bytes = body->table_at - body->touched_at + entries * sizeof(nt_table_entry);
        const uint32_t share = bytes >> nt_cluster_log2() & -16U;
        nt_prefetch(body->base);
        nt_prefetch_bytes(body->base + body->touched_at + nt_cluster_rank() * share, share);
    }
}

#endif
