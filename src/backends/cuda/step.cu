/* The kernel that decides whole rows. A cluster takes a request: a single thread block when the
 * rows alone fill the device, and up to 16 when they do not. */
#define NT_SERVES_SHARDS 0

#include "backends/cuda/chain.cuh"
#include "backends/cuda/early.cuh"
#include "backends/cuda/kernel.cuh"

/* Gets the logits on their way before the slot is known. Where the job alone says what to read, the
 * pass is ordered, and is cancelled if the slot needs another kind. The workers themselves wait for
 * the earlier kernel. */
NT_INLINE void start_early(nt_work *work, const nt_job *job, nt_at at) {
    const char *logits = nt_entry(&job->logits, at);
    const uint32_t *mask = nt_early_mask(job, job->form, at);
    nt_pass pass = {
        logits,          mask,       NULL,
        job->mask.width, job->vocab, job->form.wants_raw ? NT_WISH_RAW : NT_WISH_NOTHING,
        NT_LOG2E,        -1,         0.0F};
    if (NT_RARELY(job->form.operation == NT_SCORE && job->form.wants_raw)) {
        nt_await_earlier_kernel();
        const int64_t token = nt_integer(&job->scored, at);
        if (token >= 0 && token < job->vocab) {
            pass.ranked = (int32_t)token;
            pass.ranked_logit = nt_load_element(logits, job->logits.dtype, token);
        }
    }
    nt_start_pass(work, pass);
}

/* Top-p over a whole row wants sums from the pass. Under the pass's own traffic it takes long to
 * set up a row, so this looks at just enough of the slot's state, first. */
NT_INLINE void redirect_early_pass(nt_work *work, const nt_job *job) {
    const nt_rules *rules = &work->row.state.rules;
    if (NT_RARELY(NT_PLAN_STEP(rules->sampling.cuts) == NT_TOP_P) && !rules->editing.edits &&
        nt_needs_of(job->form, &rules->sampling).wish == NT_WISH_MASS) {
        nt_cancel_pass(work);
        if (nt_group_leader()) {
            work->pass.sums = NT_WISH_MASS;
            work->pass.factor = nt_sums_factor(rules->sampling.cut_temperature);
        }
        nt_order_task(work, NT_TASK_STREAM);
    }
}

/* ---- Directing a request ----
 *
 * A call that leads to nt_finish_deciding takes every register, and whatever outlives it is spilled
 * from the kernel's first instruction on. So the kernel makes such calls last. */

/* Any request, or with `chains` a row of one. The state has been fetched. */
NT_OUTLINE void direct(nt_work *work, bool chains, nt_at at, int32_t request, int64_t id,
                       bool repeated) {
    const nt_job *job = &work->job;
    if (chains) {
        nt_verify_row_of_chain(work, job, at, id, repeated);
    } else {
        nt_run_fetched_request(work, job, job->form, request, id, repeated);
    }
    if (NT_RARELY(work->streaming)) { /* the row did not run */
        nt_cancel_pass(work);
    }
    nt_dismiss_workers(work);
}

/* The job's `index`-th hard row, or INT32_MAX. A slot's rules do not change during a step, so both
 * launches find the same. */
NT_OUTLINE int32_t find_hard_row(const nt_job *job, int32_t index) {
    int32_t found = INT32_MAX;
#pragma unroll 8
    for (int32_t base = 0; base < job->requests; base += NT_GROUP_SIZE) {
        const int32_t request = min(base + nt_group_rank(), job->requests - 1);
        const int64_t id = nt_integer(&job->slot_ids, nt_row_at(request, 0));
        const bool counts = request == base + nt_group_rank() && id >= 0 && id < job->slots.count;
        const uint32_t hard = __ballot_sync(
            NT_ALL_LANES, job->slots.states[counts ? id : 0].rules.sampling.is_hard && counts);
        found =
            index >= 0 && index < __popc(hard) ? base + (int32_t)__fns(hard, 0, index + 1) : found;
        index -= __popc(hard);
    }
    return found;
}

NT_OUTLINE void direct_hard_row(nt_work *work) {
    const nt_job *job = &work->job;
    nt_await_earlier_kernel();
    const int32_t request = find_hard_row(job, (int32_t)blockIdx.x);
    if (request == INT32_MAX) {
        nt_dismiss_workers(work);
        return;
    }
    const int64_t id = nt_fetch_slot(work, job, request);
    direct(work, false, nt_row_at(request, 0), request, id, nt_is_repeated(job, request, id));
}

/* For a hard row in the first launch. A graph may be replayed with more of them than the second
 * launch has clusters for, and then the rest are decided here. */
NT_OUTLINE void direct_unless_taken(nt_work *work, int32_t hard_rows, int64_t id, bool repeated) {
    const int32_t request = (int32_t)blockIdx.x;
    if (request > find_hard_row(&work->job, hard_rows - 1)) {
        direct(work, false, nt_row_at(request, 0), request, id, repeated);
        return;
    }
    if (work->streaming) {
        nt_cancel_pass(work);
    }
    nt_dismiss_workers(work);
}

NT_INLINE void end_sample(nt_work *work, const nt_job *job, nt_verdict verdict) {
    const nt_at at = nt_row_at(blockIdx.x, 0);
    const uint32_t status = nt_record_verdict(work, job, at, verdict).status;
    if (nt_cluster_leader()) {
        nt_put_status(job, at, status);
    }
    nt_dismiss_workers(work);
}

NT_OUTLINE void finish_sample(nt_work *work, nt_choice choice) {
    const nt_job *job = &work->job;
    end_sample(work, job, nt_finish_deciding(work, job, nt_row_at(blockIdx.x, 0), -1, choice));
}

/* Sampling from slots has its own copy of the directing code, which is short since most of its form
 * is constant. False, with nothing done, if the row does not run. */
NT_INLINE bool direct_sample(nt_work *work, const nt_job *job, int64_t id, bool repeated) {
    const nt_at at = nt_row_at(blockIdx.x, 0);
    const nt_place place = {at, at, at};
    nt_form form = job->form;
    form.operation = NT_SAMPLE;
    form.has_slots = true;
    form.tests_drafts = false;
    form.ranks = 0;
    if (nt_group_leader()) {
        nt_admit(job, form, &place, id, repeated, &work->row);
    }
    __syncwarp();
    if (NT_RARELY(!work->row.runs)) {
        __syncwarp(); /* every lane has read that before the leader admits the row again */
        return false;
    }
    const nt_choice choice = nt_try_shortcut(work, form);
    const nt_verdict verdict = nt_verdict_on(form, choice, -1);
    if (choice.chosen &&
        (!nt_reports(form) || nt_report_at_once(work, choice, verdict.token, job, at))) {
        end_sample(work, job, verdict);
    } else {
        finish_sample(work, choice);
    }
    return true;
}

/* By the short kernel. Every thread has looked before the cluster assembles. */
NT_INLINE bool is_decided(const nt_job *job) {
    const int32_t *token = (const int32_t *)nt_entry(&job->tokens, nt_row_at(blockIdx.x, 0));
    nt_await_earlier_kernel();
    return *token != NT_UNDECIDED;
}

static __global__ void __launch_bounds__(NT_THREADS, NT_CTAS_PER_SM)
    nt_step(const nt_launch_plan plan, const __grid_constant__ nt_job job) {
    nt_work *work = nt_shared_work;
    if (NT_RARELY(job.requests == 0) /* see launch_idly */ ||
        (plan.follows_short_kernel && is_decided(&job))) {
        return;
    }
    nt_prefetch_slots(&job);
    nt_assemble_cluster();
    if (nt_serves_as_worker(work, &job)) {
        return;
    }
    const nt_at at = nt_own_row(&plan);
    const int32_t request = plan.chains ? (int32_t)at.outer : (int32_t)blockIdx.x;
    if (NT_RARELY(job.form.has_row_arrays)) {
        nt_prefetch_row_arrays(&job, job.form.operation == NT_VERIFY ? nt_row_at(request, 0) : at);
    }
    nt_set_up_work(work, &job, &plan);
    if (NT_RARELY(plan.takes_hard_rows)) {
        direct_hard_row(work);
        return;
    }
    if (plan.streams_early) {
        start_early(work, &job, at);
    } else if (job.form.operation != NT_VERIFY && !nt_given(&job.logits_rows)) {
        nt_prefetch_tiles(&job, nt_entry(&job.logits, at), NT_WORKER_WARPS);
    }
    const int64_t id = nt_fetch_slot(work, &job, request);
    const bool has_state = id >= 0 && id < job.slots.count;
    if (plan.streams_early && has_state) {
        redirect_early_pass(work, &job);
        nt_prefetch_token_table(&work->row.state);
    }
    const bool repeated = nt_is_repeated(&job, request, id);
    if (NT_RARELY(plan.hard_rows && has_state && work->row.state.rules.sampling.is_hard)) {
        direct_unless_taken(work, plan.hard_rows, id, repeated);
    } else if (job.form.operation != NT_SAMPLE || !job.form.has_slots ||
               !direct_sample(work, &job, id, repeated)) {
        direct(work, plan.chains, at, request, id, repeated);
    }
}

const nt_row_kernel nt_step_kernel = {(const void *)nt_step, sizeof(nt_work)};
