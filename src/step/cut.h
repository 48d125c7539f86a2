/* The cuts. Each moves an end of the kept window, and leaves the first token of one that has any.
 */
#ifndef NT_STEP_CUT_H
#define NT_STEP_CUT_H

#include "step/select.h"

/* How many tokens a search by mass tries first. */
#define NT_NUCLEUS_GUESS 64

/* Both need the first token. */
NT_INLINE void nt_cut_min_p(nt_work *work, nt_kept *kept) {
    const nt_row *row = &work->row;
    const double floor =
        nt_min_p_floor(&row->state.rules.sampling, row->linear, nt_key_value(kept->first));
    nt_keep_down_to(work, kept, nt_window_at_least(kept->window, floor).low);
}

NT_INLINE void nt_cut_top_p(nt_work *work, nt_kept *kept) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    const nt_measure mass = nt_kept_mass(work, kept, sampling->cut_temperature);
    const uint64_t goal = nt_nucleus_mass(sampling->top_p, nt_kept_sum(work, kept, mass));
    if (kept->listed) {
        nt_keep_listed(work, kept, nt_list_reaching(&work->list, kept->listed, goal));
    } else {
        *kept = nt_keep_until(work, *kept, mass, goal, NT_NUCLEUS_GUESS);
    }
}

/* Makes the cuts of `plan`, and stops early if the row is empty.
 *
 * Finding top-p's end in a whole row takes its total mass, which a draw can mostly do without. So
 * if `deferred` is given, such a cut is left out, and *deferred becomes the window that it applies
 * to. The cuts after it keep a count or a ratio to the first token, so they commute with it. */
NT_INLINE void nt_make_cuts(nt_work *work, nt_kept *kept, nt_plan plan, nt_window *deferred) {
    for (; plan; plan = NT_PLAN_REST(plan)) {
        if (NT_PLAN_STEP(plan) == NT_TOP_K) {
            nt_keep_count(work, kept, work->row.state.rules.sampling.top_k);
        } else if (!nt_find_first(work, kept)) {
            return;
        } else if (NT_PLAN_STEP(plan) == NT_MIN_P) {
            nt_cut_min_p(work, kept);
        } else if (deferred && !kept->listed) {
            *deferred = kept->window;
        } else {
            nt_cut_top_p(work, kept);
        }
    }
}

#endif
