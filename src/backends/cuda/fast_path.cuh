/* The fast path: the common draws, each in as few tasks as it can be: greedy, plain, min-p, top-p,
 * and top-k where it keeps few tokens. They are inline, and leave all else to the step. */
#ifndef NT_CUDA_FAST_PATH_CUH
#define NT_CUDA_FAST_PATH_CUH

#include "backends/cuda/primitives.cuh"
#include "step/draw.h"

/* Top-p tries the shortlist if the first token has at least 1 / 2^this of the mass. A race that
 * checks its winner is mostly quicker, so a few rows never do. Many rows wait for their slowest,
 * which would race several times. */
#define NT_SHORT_NUCLEUS_LOG2 4
#define NT_FEW_ROWS 4

/* A top-p cut over a whole row without edits. `total.high` is 0 if there is none. */
typedef struct nt_estimate {
    nt_measure mass;
    nt_range total;
} nt_estimate;

/* Draws among about `count` leading tokens, or gives 0 if they do not decide it. */
NT_INLINE nt_key nt_draw_from_shortlist(nt_work *work, nt_view view, int32_t count,
                                        nt_range total) {
    __syncwarp();
    if (nt_group_leader()) {
        work->orders.total = total;
        work->last_certain = UINT64_MAX;
    }
    nt_have_task_done(work, NT_TASK_SHORTLIST, view, nt_live_window(&work->row),
                      nt_guess_for(&work->row, view, count));
    return nt_winner_of_short_race(work);
}

/* The same, and with `exact` it narrows *kept. Where top-p ends too close to the estimate's error
 * for that, the list is cut again by the exact total. */
NT_INLINE nt_key nt_choose_from_shortlist(nt_work *work, nt_kept *kept, nt_estimate nucleus,
                                          bool exact) {
    const int32_t count =
        nucleus.total.high ? NT_NUCLEUS_GUESS : work->row.state.rules.sampling.top_k;
    NT_NO_UNROLL
    for (nt_range total = nucleus.total;;) {
        const nt_key winner = nt_draw_from_shortlist(work, kept->view, count, total);
        if (!exact || work->last_certain == UINT64_MAX) {
            return winner;
        }
        if (!NT_RARELY(!work->kept_listed && total.low < total.high)) {
            nt_keep_listed(work, kept, work->kept_listed);
            return kept->listed ? winner : 0;
        }
        total.low = total.high = nt_weigh(work, kept->window, nucleus.mass, kept->first).first;
    }
}

/* The first token. Unless `whole`, only the key's value is right, and a row without edits need not
 * be opened for that. */
NT_INLINE nt_key nt_quick_first(nt_work *work, nt_view view, bool whole) {
    const nt_window live = nt_live_window(&work->row);
    const nt_key first = nt_first_by_top_block(work, view, live, whole || work->row.touched);
    return NT_RARELY(!first) ? nt_search_for_first(work, view, live) : first;
}

/* A race, and under top-p what nt_draw_in_nucleus does, as far as the estimate decides it. */
NT_INLINE nt_key nt_race_at_once(nt_work *work, nt_kept kept, nt_estimate nucleus) {
    const float top_p = work->row.state.rules.sampling.top_p;
    const nt_range total = nucleus.total;
    NT_NO_UNROLL
    for (int32_t round = 0; round < NT_DEFERRED_ROUNDS; round++) {
        const nt_key winner = nt_race_in_rounds(work, kept.view, kept.window, NT_DRAW_PLAIN);
        if (!total.high ||
            nt_top_p_keeps(top_p, total.high - nt_measure_of(nucleus.mass, nt_key_value(winner)),
                           total.low)) {
            return winner; /* even if all the others came before it */
        }
        kept.window = nt_window_before(kept.window, winner);
        const uint64_t before = nt_weigh(work, kept.window, nucleus.mass, kept.window.high).first;
        if (nt_top_p_keeps(top_p, before, total.high)) {
            return nt_top_p_keeps(top_p, before, total.low) ? winner : 0;
        }
    }
    return 0;
}

NT_INLINE bool nt_prefers_shortlist(nt_estimate nucleus, bool may_race) {
    return !(may_race && gridDim.x <= NT_FEW_ROWS) &&
           nucleus.total.low >> NT_SHORT_NUCLEUS_LOG2 < (uint64_t)NT_UNIT_MASS;
}

NT_INLINE nt_key nt_choose_at_once(nt_work *work, nt_kept *kept, nt_plan cuts, bool draws,
                                   bool exact) {
    const nt_sampling *sampling = &work->row.state.rules.sampling;
    const bool has_sums = NT_PLAN_STEP(cuts) == NT_TOP_P && work->pass.sums == NT_WISH_MASS;
    const bool may_race = !cuts || cuts == NT_MIN_P || (cuts == NT_TOP_P && !exact);
    nt_estimate nucleus = {{NT_MASS, 0.0F, 0.0F}, {0, 0}};
    if (!draws || cuts == NT_MIN_P || has_sums || (exact && !cuts)) {
        kept->first = nt_quick_first(work, kept->view, !draws || exact);
        if (!draws || NT_RARELY(!kept->first)) {
            return kept->first;
        }
        if (cuts == NT_MIN_P) {
            *kept = nt_cut_min_p(work, *kept);
        } else if (has_sums) {
            nucleus.mass =
                nt_mass_measure(false, nt_key_value(kept->first), sampling->cut_temperature);
            if (!nt_estimate_mass(work, nucleus.mass, &nucleus.total)) {
                return 0;
            }
        }
    } else if (cuts &&
               (nt_leading_cut(cuts) != NT_TOP_K || sampling->top_k > NT_SHORTLIST_CAPACITY)) {
        return 0;
    }
    const bool lists = has_sums ? nt_prefers_shortlist(nucleus, may_race) : !may_race;
    const nt_key winner = lists ? nt_choose_from_shortlist(work, kept, nucleus, exact) : 0;
    return winner || !may_race ? winner : nt_race_at_once(work, *kept, nucleus);
}

#endif
