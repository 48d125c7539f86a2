/* The rules of top-p and min-p, which the samplers, the fast paths and the head all ask. */
#ifndef NT_JOB_CUTS_H
#define NT_JOB_CUTS_H

#include "job/row.h"

/* Top-p keeps a token if the mass before it is below this goal.
 * The goal never falls as `total` grows, so bounds on the total give bounds on what is kept. */
NT_INLINE uint64_t nt_top_p_goal_for(float top_p, uint64_t total) {
    const uint64_t mass = (uint64_t)ceil((double)top_p * (double)total);
    return NT_MAX(mass, (uint64_t)1);
}

NT_INLINE bool nt_top_p_keeps(float top_p, uint64_t before, uint64_t total) {
    return before < nt_top_p_goal_for(top_p, total);
}

/* What min-p leaves of a window whose first value is `top`. */
NT_INLINE nt_window nt_min_p_window(const nt_row *row, nt_window window, float top) {
    const nt_sampling *sampling = &row->state.rules.sampling;
    return nt_window_at_least(window, nt_is_linear(row)
                                          ? (double)top * (double)sampling->min_p
                                          : (double)top + (double)sampling->cut_temperature *
                                                              (double)nt_log(sampling->min_p));
}

#endif
