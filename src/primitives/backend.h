/* The back-end interface: the only functions that are declared below the folder that defines them.
 *
 * The code from here up to driver/ is compiled once for each back end. The back end's config.h,
 * which the build names in NT_CONFIG, says what it is like, and which header defines its `struct
 * nt_work`. That has an `nt_row row`, and in a fast back end an `nt_list list` and an `nt_histogram
 * histogram`.
 *
 * A fast back end defines the primitives. Each is run by the whole cluster, and gives all its
 * threads the same exact result, on any row. The *summary*, an upper bound on the values in each
 * block, only makes them quick. The reference defines nt_decide instead, and so shares nothing of
 * the step. */
#ifndef NT_PRIMITIVES_BACKEND_H
#define NT_PRIMITIVES_BACKEND_H

#include "job/output.h"
#include "state/repeats.h"

typedef struct nt_work nt_work;

#include NT_WORK_HEADER

/* Synchronises the cluster, and publishes each group's writes to the others. */
NT_INLINE void nt_cluster_sync(void);

/* Only waits for the other groups, which is much cheaper. */
NT_INLINE void nt_cluster_meet(void);

/* A hint that these logits may be the next to be read. */
NT_INLINE void nt_expect_logits(const nt_job *job, nt_at source);

/* nt_scan_in_group, by as many threads as the back end has for it. The cluster's first group calls
 * it, or `together` all do, and it then ends as nt_cluster_sync does. */
NT_INLINE uint32_t nt_run_repeat_scan(nt_work *work, const nt_repeat_scan *scan, bool together);

/* Decides the work's row and writes its nt_outputs, unless nothing can be drawn. `proposal` is the
 * token to score, or the draft to test against the row's residual, or -1. On return no thread of
 * the cluster will read the slot again. For a fast back end, step/step.h defines it over the
 * primitives. */
NT_INLINE nt_verdict nt_decide(nt_work *work, const nt_job *job, nt_form form, nt_at result,
                               int32_t proposal);

#if NT_HAS_PRIMITIVES

/* Reads the row. The summary then serves this view, and the same view without edits. If it finds
 * +inf outside the infinite view, it may stop there and show the row as empty. */
NT_INLINE void nt_summarise(nt_work *work, nt_view view, nt_wish wish);

/* The NAN and INF flags that the summary met. Valid after any primitive that gives a result. */
NT_INLINE uint32_t nt_found(const nt_work *work);

/* The window's first token, or 0. */
NT_OUTLINE nt_key nt_first(nt_work *work, nt_view view, nt_window window);

/* Its last token, or 0. */
NT_OUTLINE nt_key nt_last(nt_work *work, nt_view view, nt_window window);

/* Puts each bound through nt_revised_bound. The summary then serves this view alone. */
NT_OUTLINE void nt_revise_summary(nt_work *work, nt_view view);

/* A key that probably has somewhat more than `count` tokens above it, or 0. Only a guess. */
NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count);

/* Lists the window and returns its size, or some number above the capacity if it does not fit. */
NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window);

NT_OUTLINE uint64_t nt_sum(nt_work *work, nt_view view, nt_window window, nt_measure measure);

/* Fills the histogram. By key, it returns the lowest and highest keys in it, if it has any. */
NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure, const nt_binning *binning);

/* The winner in the window, or 0. `listed`, unless 0, says that the window is the list's start. */
NT_OUTLINE nt_key nt_run_race(nt_work *work, nt_view view, nt_window window, int32_t listed,
                              nt_draw draw);

/* Write a value for each token of the vocabulary, and a bit for each. */
NT_OUTLINE void nt_write_values(nt_work *work, nt_view view, nt_window window,
                                nt_rendering rendering, void *values, int32_t dtype);
NT_OUTLINE void nt_write_mask(nt_work *work, nt_view view, nt_window window, uint32_t *mask);

/* The rest are shortcuts, which a back end may decline by returning false or 0. */

/* A narrow range that holds the mass of all live tokens. */
NT_INLINE bool nt_estimate_mass(nt_work *work, nt_measure mass, nt_range *range);

/* The softmax of raw logits that hold no NaN or +inf; the summary then serves the raw view too. For
 * a given row it must decline always or never, and give the same bits whatever the cluster. */
NT_INLINE bool nt_raw_softmax(nt_work *work, nt_softmax *softmax);

/* How many tokens rank before this one in the raw view. */
NT_INLINE bool nt_count_raw_before(nt_work *work, int32_t token, uint64_t *before);

/* The plain draw from all live tokens under `cuts`, or without `draws` the first of them. With
 * `exact` it also narrows *kept, which has them all, to what the cuts keep. */
NT_INLINE nt_key nt_choose_at_once(nt_work *work, nt_kept *kept, nt_plan cuts, bool draws,
                                   bool exact);

/* nt_raw_softmax, and with it lists some leading raw tokens: *listed of them, at least `count`
 * unless that is all there are. */
NT_INLINE bool nt_list_raw_at_once(nt_work *work, int32_t count, nt_softmax *softmax,
                                   int32_t *listed);

/* The softmax of the kept tokens, whose first is known, and how many rank before the chosen one. */
NT_INLINE bool nt_weigh_kept_at_once(nt_work *work, nt_choice choice, nt_softmax *softmax,
                                     uint64_t *before);

#endif

#endif
