/* One step over a back end's primitives: summarise, cut, draw, report. */
#ifndef NT_STEP_STEP_H
#define NT_STEP_STEP_H

#include "core/request.h"
#include "step/draw.h"
#include "step/report.h"

/* What a job needs of one row. */
typedef struct nt_needs {
    nt_plan cuts;
    bool exact;      /* the kept set itself, and not just a draw from it */
    bool draws;      /* a race */
    bool only_first; /* the kept set is the first token alone */
    nt_wish wish;
} nt_needs;

NT_INLINE nt_needs nt_needs_of(const nt_job *job, const nt_row *row) {
    const nt_sampling *sampling = &row->state.rules.sampling;
    const bool processes = job->task == NT_PROCESS;
    nt_needs needs;
    needs.exact = processes || job->wants_kept ||
                  (job->wants_logprobs && job->logprobs_mode == NEXTOK_LOGPROBS_PROCESSED) ||
                  (job->task == NT_VERIFY && nt_given(&job->drafts.probs));
    needs.draws = !sampling->greedy && (job->task == NT_SAMPLE || job->task == NT_VERIFY);
    needs.only_first = sampling->greedy && (!processes || job->stage == NEXTOK_STAGE_PROBABILITIES);
    const bool cuts = processes ? job->stage != NEXTOK_STAGE_EDITED : needs.draws || needs.exact;
    needs.cuts = cuts && !needs.only_first ? sampling->cuts : 0;
    if (job->wants_logprobs && job->logprobs_mode == NEXTOK_LOGPROBS_RAW) {
        needs.wish = NT_WISH_RAW;
    } else {
        const bool top_p_leads = NT_PLAN_STEP(needs.cuts) == NT_TOP_P;
        needs.wish = top_p_leads && !needs.exact ? NT_WISH_MASS : NT_WISH_NOTHING;
    }
    return needs;
}

/* Cuts the view and draws from it; without a draw, gives the first token. 0 if the view is empty.
 */
NT_INLINE nt_key nt_choose(nt_work *work, nt_kept *kept, nt_needs needs, const nt_job *job,
                           int32_t proposal) {
    nt_window nucleus = {0, 0};
    nt_make_cuts(work, kept, needs.cuts, needs.exact ? NULL : &nucleus);
    if (nucleus.high) {
        return nt_draw_in_nucleus(work, *kept, nucleus);
    }
    if ((needs.exact || !needs.draws) && !nt_find_first(work, kept)) {
        return 0;
    }
    if (!needs.draws) {
        return kept->first;
    }
    if (job->task == NT_VERIFY && nt_given(&job->drafts.probs)) {
        return nt_draw_against_draft(work, *kept, proposal);
    }
    return nt_run_race(work, kept->view, kept->window, kept->listed, NT_DRAW_PLAIN);
}

NT_INLINE void nt_report(nt_work *work, nt_kept kept, nt_needs needs, int32_t token,
                         const nt_job *job, nt_at at) {
    if (needs.only_first) {
        nt_keep_down_to(work, &kept, kept.first);
    }
    if (job->task == NT_PROCESS) {
        nt_report_values(work, &kept, job, at);
    }
    if (job->wants_kept) {
        nt_report_kept(work, &kept, &job->outputs, at);
    }
    if (job->wants_logprobs) {
        nt_report_logprobs(work, kept, token, job, at);
    }
    nt_crew_sync();
}

NT_INLINE nt_verdict nt_decide(nt_work *work, nt_row *row, const nt_job *job, nt_at result,
                               int32_t proposal) {
    const nt_needs needs = nt_needs_of(job, row);
    nt_verdict verdict = {-1, 0};
    for (nt_view view = nt_full_view(row);; nt_crew_sync()) {
        nt_summarise(work, view, needs.wish);
        nt_kept kept = nt_keep_all(work, view);
        const nt_key chosen = nt_choose(work, &kept, needs, job, proposal);
        verdict.status = nt_found(work);
        if ((verdict.status & NEXTOK_STATUS_INF) && !(view & NT_VIEW_INFINITE)) {
            view = nt_infinite_view(view);
        } else if (!chosen && (view & NT_VIEW_NO_STOPS)) {
            view &= ~NT_VIEW_NO_STOPS;
        } else if (!chosen) {
            return verdict;
        } else {
            verdict.token = job->task == NT_SCORE ? proposal : nt_key_token(chosen);
            if (job->task == NT_PROCESS || job->wants_kept || job->wants_logprobs) {
                nt_report(work, kept, needs, verdict.token, job, result);
            }
            return verdict;
        }
    }
}

#endif
