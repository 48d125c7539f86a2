/* The short kernel, which samples the common requests of a small batch.
 *
 * In an engine a step finds its code in no cache, and a small batch takes as long as that code
 * takes to arrive. A launch fetches only the start of a kernel ahead, so here all that is usually
 * run fits there. The first warp sets the row up while the workers read it. They then draw by
 * themselves, and it records their token. A row that needs anything else is left, unchanged, to the
 * step's kernel, which is always launched next. */
#define NT_SERVES_SHARDS 0
#define NT_ONLY_COMMON_ROWS 1

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/short/draw.cuh"
#include "driver/row.h"

#if NT_HAS_CLUSTERS && NT_CAN_BUILD_CLUSTERS

/* ---- The first warp ---- */

NT_INLINE bool is_served(nt_form form, const nt_row *row) {
    const nt_sampling *sampling = &row->state.rules.sampling;
    const bool has_kept_total = !sampling->greedy && nt_leading_cut(sampling->cuts) != NT_TOP_P;
    return row->state.rules.is_common &&
           (!form.wants_logprobs || row->top_count < 0 || has_kept_total);
}

/* As if no other row had the slot, whose id this gives. */
NT_INLINE int64_t set_up_row(nt_work *work, const nt_job *job, nt_form form, nt_at at) {
    const nt_place place = {at, at, at};
    nt_row *row = &work->row;
    if (NT_RARELY(form.has_row_arrays)) {
        nt_prefetch_row_arrays(job, at);
    }
    const int64_t id = nt_fetch_slot(work, job, (int32_t)at.outer);
    nt_await_starts();
    nt_expect_tops();
    if (id >= 0 && id < job->slots.count) {
        nt_prefetch_token_table(&row->state);
    }
    if (nt_group_leader()) {
        nt_admit(job, form, &place, id, false, row);
        work->short_draw.is_served = row->runs && is_served(form, row);
        work->short_draw.chosen = 0;
        work->short_draw.listed = false;
        work->clean = true;
        work->queued = 0;
        work->staged = 0;
        work->orders.window = nt_live_window(row);
        work->orders.total = {0, 0};
    }
    return id;
}

NT_INLINE void report(const nt_work *work, const nt_job *job, nt_at at, nt_key chosen) {
    if (work->row.top_count < 0) {
        nt_blank_logprobs(&job->outputs, at);
        return;
    }
    const float temperature = work->row.state.rules.sampling.temperature;
    const nt_measure mass = nt_mass_measure(false, work->short_draw.top, temperature);
    const nt_record sums = work->short_draw.listed
                               ? nt_weigh_listed(work, work->kept_listed, mass, chosen)
                               : work->short_draw.sums;
    const nt_description described = {0,      nt_live_window(&work->row),
                                      0,      {mass, temperature, (float)sums.first},
                                      chosen, sums.second};
    nt_write_logprob(&described, &job->outputs, at);
}

NT_INLINE void refuse(nt_row *row, uint32_t status) {
    if (nt_group_leader()) {
        row->runs = false;
        row->status = status;
    }
    nt_group_sync();
}

NT_INLINE nt_key winner(const nt_work *work) {
    return work->short_draw.listed ? nt_winner_of_short_race(work) : work->short_draw.chosen;
}

NT_INLINE void record(nt_work *work, const nt_job *job, nt_form form, nt_at at, nt_key chosen) {
    if (NT_RARELY(!chosen && work->row.runs)) {
        if (nt_cluster_leader()) {
            nt_put_integer(&job->tokens, at, 0, NT_UNDECIDED);
        }
        return;
    }
    if (form.wants_logprobs && chosen) {
        report(work, job, at, chosen);
    }
    const nt_verdict verdict = {chosen ? nt_key_token(chosen) : -1, 0};
    const uint32_t status = nt_write_verdict(&work->row, job, at, verdict).status;
    if (nt_cluster_leader()) {
        nt_put_status(job, at, status);
    }
}

NT_INLINE void look_after_slot(nt_work *work, const nt_job *job, nt_form form) {
    const nt_at at = nt_row_at(blockIdx.x, 0);
    const int64_t id = set_up_row(work, job, form, at);
    nt_block_sync();
    const uint32_t slot_status =
        nt_slot_id_status(&job->slots, id, nt_is_repeated(job, (int32_t)at.outer, id));
    const bool can_record = !slot_status && !nt_needs_following(&work->row);
    nt_block_sync();
    if (NT_RARELY(slot_status)) {
        refuse(&work->row, slot_status);
    }
    record(work, job, form, at, can_record ? winner(work) : 0);
}

/* ---- The workers ---- */

NT_INLINE void draw(nt_work *work, nt_form form, int32_t blocks, nt_key first) {
    const nt_row *row = &work->row;
    const nt_sampling *sampling = &row->state.rules.sampling;
    const nt_view view = nt_full_view(row);
    const bool reports = form.wants_logprobs && row->top_count >= 0;
    const bool needs_first = sampling->greedy || sampling->cuts || reports;
    const int32_t top_k = sampling->greedy ? 0 : sampling->top_k;
    nt_progress progress = {blocks, 1, 0};
    int32_t listed = 0;
    if (nt_most_raised(row, view) > 0.0F) {
        nt_raise_dealt_bounds(row, view);
    }
    if (top_k || (needs_first && row->touched)) {
        listed = nt_list_leading(work, &progress, view, max(top_k, 1));
        if (NT_RARELY(!listed)) {
            return;
        }
        first = work->list.keys[0];
    }
    nt_outcome outcome = {first, {}};
    if (top_k) {
        nt_draw_listed(work, progress, view, listed);
    } else if (!sampling->greedy) {
        outcome = nt_draw_unlisted(work, &progress, view, first, reports);
    }
    if (nt_worker() == 0) {
        work->short_draw.chosen = outcome.chosen;
        work->short_draw.top = nt_key_value(first);
        work->short_draw.sums = outcome.sums;
        work->short_draw.listed = top_k > 0;
    }
}

NT_INLINE void work_on_row(nt_work *work, const nt_job *job, nt_form form, int32_t blocks) {
    const nt_at at = nt_row_at(blockIdx.x, 0);
    const nt_pass pass = {nt_entry(&job->logits, at),
                          nt_early_mask(job, form, at),
                          NULL,
                          job->mask.width,
                          job->vocab,
                          NT_WISH_NOTHING,
                          0.0F,
                          -1,
                          0.0F};
    nt_await_earlier_kernel();
    const nt_key own_top = nt_bound_blocks(&pass, job->logits.dtype, blocks);
    nt_await_starts();
    nt_share_tops(work, own_top);
    if (nt_worker() < NT_WARP) {
        const nt_key first = nt_open_top(&pass, job->logits.dtype, nt_receive_tops(work));
        if (nt_worker() == 0) {
            work->short_draw.unedited_first = first;
        }
    }
    nt_block_sync();
    const nt_key first = work->short_draw.unedited_first;
    if (work->short_draw.is_served && first) {
        draw(work, form, blocks, first);
    }
    nt_block_sync();
}

#endif

/* A BARE job has neither logprobs nor row arrays. Only without those does the code quite fit. */
template <bool BARE>
static __global__ void __launch_bounds__(NT_THREADS, NT_CTAS_PER_SM)
    nt_short_step(const int32_t blocks, const __grid_constant__ nt_job job) {
#if NT_HAS_CLUSTERS && NT_CAN_BUILD_CLUSTERS
    nt_work *work = nt_shared_work;
    if (NT_RARELY(job.requests == 0)) { /* see launch_idly */
        return;
    }
    nt_form form = job.form;
    form.operation = NT_SAMPLE;
    form.has_slots = true;
    form.ranks = 0;
    form.has_row_arrays &= !BARE;
    form.wants_logprobs &= !BARE;
    nt_prefetch_slots(&job);
    nt_announce_start();
    if (__shfl_sync(NT_ALL_LANES, threadIdx.x, 0) >= NT_GROUP_SIZE) {
        work_on_row(work, &job, form, blocks);
    } else {
        look_after_slot(work, &job, form);
    }
#endif
}

const nt_row_kernel nt_short_kernel = {(const void *)nt_short_step<false>, sizeof(nt_work)};
const nt_row_kernel nt_bare_short_kernel = {(const void *)nt_short_step<true>, sizeof(nt_work)};
