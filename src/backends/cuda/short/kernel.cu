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

NT_INLINE bool is_served(const nt_job *job, const nt_row *row) {
    const nt_sampling *sampling = &row->state.rules.sampling;
    const bool has_kept_total = !sampling->greedy && (sampling->top_k || sampling->top_p >= 1.0F);
    return row->state.rules.is_common && !nt_needs_following(row) &&
           (!job->form.wants_logprobs || row->top_count < 0 || has_kept_total);
}

NT_INLINE void set_up_row(nt_work *work, const nt_job *job, nt_at at) {
    const nt_place place = {at, at, at};
    nt_row *row = &work->row;
    nt_form form = job->form;
    form.operation = NT_SAMPLE;
    form.has_slots = true;
    form.ranks = 0;
    if (NT_RARELY(form.has_row_arrays)) {
        nt_prefetch_row_arrays(job, at);
    }
    const int64_t id = nt_fetch_slot(work, job, (int32_t)at.outer);
    nt_await_starts();
    nt_expect_tops();
    if (id >= 0 && id < job->slots.count) {
        nt_prefetch_token_table(&row->state);
    }
    const bool repeated = nt_is_repeated(job, (int32_t)at.outer, id);
    if (nt_group_leader()) {
        nt_admit(job, form, &place, id, repeated, row);
        work->short_draw.is_served = row->runs && is_served(job, row);
        work->short_draw.chosen = 0;
        work->short_draw.listed = false;
        work->clean = true;
        work->queued = 0;
        work->staged = 0;
        work->orders.window = nt_live_window(row);
        work->orders.total = {0, 0};
    }
}

NT_OUTLINE void report(nt_key chosen) {
    const nt_work *work = nt_shared_work;
    const nt_job *job = &work->job;
    const nt_at at = nt_row_at(blockIdx.x, 0);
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

NT_INLINE void record(nt_work *work, const nt_job *job, nt_at at) {
    const nt_key chosen =
        work->short_draw.listed ? nt_winner_of_short_race(work) : work->short_draw.chosen;
    if (NT_RARELY(!chosen && work->row.runs)) {
        if (nt_cluster_leader()) {
            nt_put_integer(&job->tokens, at, 0, NT_UNDECIDED);
        }
        return;
    }
    if (job->form.wants_logprobs && chosen) {
        report(chosen);
    }
    const nt_verdict verdict = {chosen ? nt_key_token(chosen) : -1, 0};
    const uint32_t status = nt_write_verdict(&work->row, &work->job, at, verdict).status;
    if (nt_cluster_leader()) {
        nt_put_status(job, at, status);
    }
}

/* ---- The workers ---- */

/* The first token of a row without edits. */
NT_INLINE nt_key open_top_block(const nt_work *work, nt_key top) {
    const nt_row *row = &work->row;
    const int32_t token = nt_key_token(top) + nt_lane();
    const bool allowed =
        nt_allowed_word(row, NT_VIEW_BANS, nt_block_of(token)) & nt_token_bit(token);
    const bool is_top = nt_fetch_logit(work, token) == nt_key_value(top) && allowed;
    return top - (nt_key)nt_lowest_bit(__ballot_sync(NT_ALL_LANES, is_top));
}

NT_INLINE void draw(nt_work *work, const nt_job *job, int32_t blocks, nt_key top) {
    const nt_row *row = &work->row;
    const nt_sampling *sampling = &row->state.rules.sampling;
    const nt_view view = nt_full_view(row);
    const bool reports = job->form.wants_logprobs && row->top_count >= 0;
    const bool needs_first = sampling->greedy || sampling->cuts || reports;
    const int32_t top_k = sampling->greedy ? 0 : sampling->top_k;
    nt_progress progress = {blocks, 1, 0};
    nt_key first = top;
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
    } else if (sampling->greedy || sampling->top_p < 1.0F) {
        first = open_top_block(work, top);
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

NT_INLINE void work_on_row(nt_work *work, const nt_job *job, int32_t blocks) {
    const nt_key own_top = nt_bound_blocks(job, blocks);
    nt_await_starts();
    nt_share_tops(work, own_top);
    nt_copy_job(work, job);
    const nt_key top = nt_receive_tops(work);
    nt_block_sync();
    if (work->short_draw.is_served && nt_in_window(nt_live_window(&work->row), top)) {
        draw(work, job, blocks, top);
    }
    nt_block_sync();
}

#endif

static __global__ void __launch_bounds__(NT_THREADS, NT_CTAS_PER_SM)
    nt_short_step(const int32_t blocks, const __grid_constant__ nt_job job) {
#if NT_HAS_CLUSTERS && NT_CAN_BUILD_CLUSTERS
    nt_work *work = nt_shared_work;
    if (NT_RARELY(job.requests == 0)) { /* see launch_idly */
        return;
    }
    nt_prefetch_slots(&job);
    nt_announce_start();
    if (__shfl_sync(NT_ALL_LANES, threadIdx.x, 0) >= NT_GROUP_SIZE) {
        work_on_row(work, &job, blocks);
        return;
    }
    const nt_at at = nt_row_at(blockIdx.x, 0);
    set_up_row(work, &job, at);
    nt_block_sync();
    nt_block_sync();
    record(work, &job, at);
#endif
}

const nt_row_kernel nt_short_kernel = {(const void *)nt_short_step, sizeof(nt_work)};
