/* The step's primitives, as the group runs them: it orders tasks, and combines their results across
 * the workers and the cluster. */
#ifndef NT_CUDA_PRIMITIVES_CUH
#define NT_CUDA_PRIMITIVES_CUH

#include "backends/cuda/workers.cuh"

/* Above this, the difference of two logits could overflow and still matter to an estimate. */
#define NT_HOTTEST_ESTIMATE 1e6F

/* Raw logprobs list this many tokens at least, so that the drawn one's rank is mostly among them.
 */
#define NT_FEWEST_RAW_LISTED 32

/* A race's first scan goes this far below the highest ceiling, which takes in about forty blocks.
 * Its second takes in about three hundred. */
#define NT_FIRST_SCAN_DEPTH 3.0F
#define NT_SECOND_SCAN_DEPTH 5.0F

/* The leader has written the task's other arguments. */
NT_INLINE void nt_order_task(nt_work *work, nt_task task) {
    if (nt_group_leader()) {
        work->orders.task = task;
    }
    nt_block_sync();
}

NT_INLINE void nt_await_task(void) {
    nt_block_sync();
}

NT_INLINE void nt_have_task_done(nt_work *work, nt_task task, nt_view view, nt_window window,
                                 int32_t count) {
    __builtin_assume(__isShared(work)); /* which a function that shard/ calls cannot tell */
    __syncwarp();
    if (nt_group_leader()) {
        work->orders.view = view;
        work->orders.count = count;
        work->orders.window = window;
        work->queued = 0;
        work->staged = 0;
    }
    nt_order_task(work, task);
    nt_await_task();
}

/* The same for a task that has a result, and gives the block's own. */
NT_INLINE nt_record nt_run_task(nt_work *work, nt_task task, nt_view view, nt_window window,
                                int32_t count) {
    nt_have_task_done(work, task, view, window, count);
    return nt_combine_array(work->of_warps, NT_WORKER_WARPS, nt_rule_of(task));
}

NT_INLINE nt_record nt_run_in_cluster(nt_work *work, nt_task task, nt_view view, nt_window window,
                                      int32_t count) {
    return nt_cluster_combine(nt_run_task(work, task, view, window, count), nt_rule_of(task));
}

NT_INLINE uint32_t nt_run_repeat_scan(nt_work *work, const nt_repeat_scan *scan, bool together) {
    if (scan->tail.length == 0) {
        return 0;
    }
    if (nt_group_leader()) {
        work->repeat_scan = *scan;
    }
    const nt_record edits =
        nt_run_task(work, NT_TASK_SCAN_REPEATS, NT_VIEW_RAW, {}, together ? nt_cluster_size() : 1);
    if (!together) {
        return (uint32_t)edits.first;
    }
    nt_cluster_sync();
    return (uint32_t)nt_cluster_combine(edits, NT_ADD_FIRST).first;
}

/* ---- The summary ---- */

NT_INLINE void nt_start_pass(nt_work *work, nt_pass pass) {
    __syncwarp();
    if (nt_group_leader()) {
        work->pass = pass;
    }
    nt_order_task(work, NT_TASK_STREAM);
}

NT_INLINE float nt_sums_factor(float temperature) {
    return __fdividef(NT_LOG2E, temperature);
}

NT_INLINE bool nt_is_estimable(const nt_row *row) {
    return !row->touched && !row->linear &&
           row->state.rules.sampling.cut_temperature < NT_HOTTEST_ESTIMATE;
}

NT_INLINE void nt_cancel_pass(nt_work *work) {
    if (nt_group_leader()) {
        atomicOr(&work->cancelled, 1U);
    }
    nt_await_task();
    if (nt_group_leader()) {
        work->cancelled = 0;
    }
}

NT_INLINE void nt_start_pass_for(nt_work *work, nt_view view, nt_wish wish) {
    const nt_row *row = &work->row;
    if (work->streaming) {
        nt_cancel_pass(work);
    }
    const bool bans = view & NT_VIEW_BANS;
    const bool estimates =
        wish == NT_WISH_MASS && nt_is_estimable(row) && !(view & NT_VIEW_INFINITE);
    const float temperature = estimates ? row->state.rules.sampling.cut_temperature : 1.0F;
    nt_start_pass(work, {row->logits, bans ? row->mask : NULL, bans ? row->allowed : NULL,
                         row->mask_words, row->vocab,
                         wish == NT_WISH_MASS && !estimates ? NT_WISH_NOTHING : wish,
                         estimates ? nt_sums_factor(temperature) : NT_LOG2E, -1, 0.0F});
}

/* A bound that an edit raises; token -1 for none. */
typedef struct nt_raised {
    int32_t token;
    float bound;
} nt_raised;

/* Waits for the pass, and gives the highest nt_block_key that it found. */
NT_INLINE nt_key nt_end_pass(nt_work *work, nt_view view, nt_wish wish) {
    const bool has_raw_bounds = wish == NT_WISH_RAW && nt_is_masked(&work->row, view);
    const nt_streamed *of_warp = &work->streamed[min(nt_lane(), NT_WORKER_WARPS - 1)];
    nt_await_task();
    const nt_key top_block = nt_warp_max(of_warp->top_block);
    const uint32_t mine = nt_lane() < NT_WORKER_WARPS ? of_warp->before_ranked : 0;
    const uint32_t before = wish == NT_WISH_RAW ? __reduce_add_sync(NT_ALL_LANES, mine) : 0;
    if (nt_group_leader()) {
        nt_mail.found = 0;
        work->streaming = false;
        work->before_ranked = before;
        work->raw_view_at = has_raw_bounds ? work->layout.raw_bounds_at : 0;
    }
    return top_block;
}

/* Whether the lanes can look up one raised token each. */
NT_INLINE bool nt_raises_few(const nt_row *row, nt_view view) {
    return nt_raise_count(row, view) <= NT_GROUP_SIZE && nt_most_raised(row, view) != INFINITY;
}

/* Brings edits and values that are not finite into the bounds, and gives the new top block. */
NT_INLINE nt_key nt_amend_summary(nt_work *work, nt_view view, bool clean, nt_raised raised,
                                  nt_key top_block) {
    if (NT_RARELY(!clean)) {
        nt_have_task_done(work, NT_TASK_REPAIR, view, {}, 0);
    }
    if (NT_RARELY(!nt_raises_few(&work->row, view))) {
        nt_have_task_done(work, NT_TASK_RAISE, view, {}, nt_raise_count(&work->row, view));
        return NT_UNKNOWN_BLOCK;
    }
    if (raised.token >= 0) {
        nt_raise_bound(work, raised.token, raised.bound);
        top_block = NT_MAX(top_block, nt_block_key(nt_order(raised.bound), raised.token));
    }
    return clean ? nt_warp_max(top_block) : NT_UNKNOWN_BLOCK;
}

NT_INLINE void nt_summarise(nt_work *work, nt_view view, nt_wish wish) {
    const nt_row *row = &work->row;
    if (!work->streaming || row->allowed ||
        (wish == NT_WISH_MASS && work->pass.sums != wish && nt_is_estimable(row))) {
        nt_start_pass_for(work, view, wish);
    }
    /* A few raised tokens are looked up here while the row streams. */
    const bool raises = nt_most_raised(row, view) > 0.0F;
    nt_raised raised = {-1, 0.0F};
    if (raises && nt_raises_few(row, view) && nt_group_rank() < nt_raise_count(row, view)) {
        raised.token = nt_raise_by_bias(row, view, nt_group_rank(), &raised.bound);
    }
    nt_key top_block = nt_end_pass(work, view, wish);
    const bool clean = top_block < nt_lowest_key(INFINITY) && !(view & NT_VIEW_INFINITE);
    if (raises || NT_RARELY(!clean)) {
        top_block = nt_amend_summary(work, view, clean, raised, top_block);
    }
    if (nt_group_leader()) {
        work->clean = clean;
        work->top_block = top_block;
    }
    __syncwarp();
}

NT_OUTLINE void nt_revise_summary(nt_work *work, nt_view view) {
    __syncwarp();
    if (nt_group_leader()) {
        work->top_block = NT_UNKNOWN_BLOCK;
    }
    NT_GROUP_FOR(entry, nt_summary_entries(work)) {
        nt_summary[entry] =
            nt_order(nt_revised_bound(&work->row, view, nt_order_value(nt_summary[entry])));
    }
    __syncwarp();
}

NT_INLINE uint32_t nt_found(const nt_work *) {
    return nt_cluster_found();
}

/* Adds up the tile sums, on the scale of `mass`. `most` is the order of the highest tile's top. */
NT_INLINE nt_record nt_add_tiles(const nt_work *work, float top, float factor) {
    nt_record mine = {};
    NT_GROUP_FOR(tile, work->tiles) {
        nt_add_tile(work, tile, top, factor, &mine);
    }
    return nt_cluster_combine(nt_warp_combine(mine, NT_ADD_FIRST), NT_ADD_FIRST);
}

/* In units of 2^-24, a term that is x bits below the top differs from its exact mass by less than
 * 6.3 x through the exponents' roundings, and 35 through the powers and the sums. The terms'
 * weighted mean of x is at most the entropy, 22 bits, so the total errs by less than 2^-16.
 * Rounding masses to integers adds up to a half for each token. */
NT_INLINE uint64_t nt_error_of_estimate(const nt_row *row, uint64_t total) {
    return (total >> 16) + (uint64_t)row->vocab;
}

NT_INLINE bool nt_estimate_mass(nt_work *work, nt_measure mass, nt_range *range) {
    if (work->pass.sums != NT_WISH_MASS || !nt_is_estimable(&work->row)) {
        return false;
    }
    const nt_record all = nt_add_tiles(work, mass.top, mass.factor);
    if (all.most >= nt_order(INFINITY)) {
        return false;
    }
    const uint64_t error = nt_error_of_estimate(&work->row, all.first);
    *range = {all.first - error, all.first + error};
    return true;
}

NT_INLINE bool nt_raw_softmax(nt_work *work, nt_softmax *softmax) {
    nt_record mine = {};
    NT_GROUP_FOR(tile, work->tiles) {
        mine.most = max(mine.most, nt_order(nt_tile_sums(work)[tile].top));
    }
    const uint32_t top = nt_cluster_combine(nt_warp_combine(mine, NT_MAX_MOST), NT_MAX_MOST).most;
    if (top >= nt_order(INFINITY)) {
        return false;
    }
    const nt_measure mass = nt_mass_measure(false, nt_order_value(top), 1.0F);
    *softmax = {mass, 1.0F, (float)nt_add_tiles(work, mass.top, mass.factor).first};
    return true;
}

NT_INLINE bool nt_count_raw_before(nt_work *work, int32_t token, uint64_t *before) {
    if (work->pass.ranked != token || !(fabsf(work->pass.ranked_logit) < INFINITY)) {
        return false;
    }
    *before = nt_cluster_combine({work->before_ranked, 0, 0, 0, 0}, NT_ADD_FIRST).first;
    return true;
}

/* ---- Searching and summing ---- */

NT_OUTLINE nt_key nt_scan_for_first(nt_work *work, nt_view view, nt_window window) {
    return nt_run_in_cluster(work, NT_TASK_FIND_ENDS, view, window, 0).first;
}

NT_OUTLINE nt_key nt_last(nt_work *work, nt_view view, nt_window window) {
    const nt_record ends = nt_run_in_cluster(work, NT_TASK_FIND_ENDS, view, window, 0);
    return ends.first ? ~ends.second : 0;
}

/* Each warp opens its best block. That settles it unless an unopened bound is as high. */
NT_OUTLINE nt_key nt_search_for_first(nt_work *work, nt_view view, nt_window window) {
    const nt_record opened = nt_run_in_cluster(work, NT_TASK_OPEN_BEST_BLOCKS, view, window, 0);
    const nt_window earlier = nt_window_before(window, opened.first);
    if (nt_order_key(opened.most, 0) < earlier.low) {
        return opened.first;
    }
    const nt_key better = nt_scan_for_first(work, view, earlier);
    return better ? better : opened.first;
}

/* The group opens the block with the highest bound, which needs no task. A token that attains the
 * cluster's highest is the first; else this gives 0. Unless it `opens`, the bound is taken on
 * trust.
 */
NT_INLINE nt_key nt_first_by_top_block(nt_work *work, nt_view view, nt_window window, bool opens) {
    nt_record top = {0, work->top_block, 0, 0, 0};
    if (opens) {
        const int32_t token = nt_key_token(top.second) + nt_lane();
        const float logit = nt_fetch_logit(work, token);
        top.first = nt_warp_max(nt_key_in_window(work, view, window, token, logit));
    } else {
        top.first = nt_in_window(window, top.second) ? top.second : 0;
    }
    top = nt_cluster_combine(top, NT_MAX_BOTH);
    return top.second - top.first < NT_BLOCK ? top.first : 0;
}

NT_OUTLINE nt_key nt_first(nt_work *work, nt_view view, nt_window window) {
    const bool by_top = nt_is_open_ended(window) && (view != NT_VIEW_RAW || !work->raw_view_at);
    const nt_key first = by_top ? nt_first_by_top_block(work, view, window, true) : 0;
    return first ? first : nt_search_for_first(work, view, window);
}

NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count) {
    if (count > NT_MAX_BINS * 3 / 4 || count > nt_block_count(&work->row) / 2) {
        return 0;
    }
    nt_have_task_done(work, NT_TASK_GUESS, view, {}, count);
    return work->orders.window.low;
}

NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window) {
    nt_have_task_done(work, NT_TASK_GATHER, view, window, 0);
    return work->listed;
}

NT_INLINE bool nt_list_raw_at_once(nt_work *work, int32_t count, nt_softmax *softmax,
                                   int32_t *listed) {
    if (count == 0 && work->pass.ranked >= 0) { /* the rank needs no list */
        return nt_raw_softmax(work, softmax);
    }
    if (count > NT_SHORTLIST_CAPACITY) {
        return false;
    }
    nt_have_task_done(work, NT_TASK_SHORTLIST, NT_VIEW_RAW, nt_live_window(&work->row),
                      NT_MAX(count, NT_FEWEST_RAW_LISTED));
    if (NT_RARELY(work->listed == 0 || work->listed > NT_LIST_CAPACITY ||
                  (work->listed < count && !nt_is_all_listed(work)))) {
        return false;
    }
    const nt_record sum = nt_cluster_combine(
        nt_combine_array(work->of_warps, NT_WORKER_WARPS, NT_ADD_FIRST), NT_ADD_FIRST);
    *softmax = {nt_mass_measure(false, nt_key_value(work->list.keys[0]), 1.0F), 1.0F,
                (float)sum.first};
    *listed = work->listed;
    return sum.most < nt_order(INFINITY);
}

NT_OUTLINE uint64_t nt_sum(nt_work *work, nt_view view, nt_window window, nt_measure measure) {
    if (nt_group_leader()) {
        work->orders.measure = measure;
    }
    return nt_run_in_cluster(work, NT_TASK_SUM, view, nt_weighty_window(window, measure), 0).first;
}

/* For a row that has no edits and only finite values, and an open-ended window. `first` is its
 * mass, and `second` how many of its tokens rank before `key`. */
NT_INLINE nt_record nt_weigh(nt_work *work, nt_window window, nt_measure mass, nt_key key) {
    if (nt_group_leader()) {
        work->orders.measure = mass;
        work->orders.counted = key + 1;
    }
    return nt_run_in_cluster(work, NT_TASK_WEIGH, NT_VIEW_BANS, window, 0);
}

/* The same for the list's first `count` entries, by the group. */
NT_INLINE nt_record nt_weigh_listed(const nt_work *work, int32_t count, nt_measure mass,
                                    nt_key key) {
    nt_record mine = {};
    NT_GROUP_FOR(i, count) {
        mine.first += nt_measure_of(mass, nt_key_value(work->list.keys[i]));
        mine.second += work->list.keys[i] > key;
    }
    return nt_warp_combine(mine, NT_ADD_BOTH);
}

NT_INLINE bool nt_weigh_kept_at_once(nt_work *work, nt_choice choice, nt_softmax *softmax,
                                     uint64_t *before) {
    const nt_kept kept = choice.kept;
    const bool is_plain = !work->row.touched && !choice.found && nt_is_open_ended(kept.window) &&
                          kept.view == nt_common_view(kept.view);
    if (work->row.linear || !(kept.listed || is_plain)) {
        return false;
    }
    const float temperature = work->row.state.rules.sampling.temperature;
    const nt_measure mass = nt_mass_measure(false, nt_key_value(kept.first), temperature);
    const nt_record sums = kept.listed ? nt_weigh_listed(work, kept.listed, mass, choice.chosen)
                                       : nt_weigh(work, kept.window, mass, choice.chosen);
    *softmax = {mass, temperature, (float)sums.first};
    *before = sums.second;
    return true;
}

NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure, const nt_binning *binning) {
    if (nt_group_leader()) {
        work->orders.measure = measure;
        work->orders.binning = *binning;
    }
    const nt_record seen = nt_run_in_cluster(work, NT_TASK_HISTOGRAM, view, window, 0);
    if (nt_cluster_size() > 1) {
        const uint32_t bytes = sizeof work->histogram.measures + sizeof work->histogram.counts;
        nt_have_task_done(work, NT_TASK_SPREAD_HISTOGRAM, view, window, 0);
        nt_trade({}, bytes);
        nt_have_task_done(work, NT_TASK_MERGE_HISTOGRAMS, view, window, 0);
        nt_trade({}, bytes);
    }
    return {~seen.second, seen.first};
}

NT_INLINE uint32_t nt_order_to_beat(nt_record leader) {
    return nt_order(nt_ceiling_to_beat(nt_record_score(leader)));
}

/* Scans the blocks that still have a chance. Behind a weak leader those are thousands, so the ones
 * close to `unopened`, the highest ceiling, go first. */
NT_OUTLINE nt_key nt_race_contenders(nt_work *work, nt_view view, nt_window window,
                                     nt_record leader, uint32_t unopened) {
    NT_NO_UNROLL
    for (int32_t scan = 0;; scan++) {
        const float depth = scan == 0 ? NT_FIRST_SCAN_DEPTH : NT_SECOND_SCAN_DEPTH;
        const uint32_t likely = scan < 2 ? nt_order(nt_order_value(unopened) - depth) : 0;
        const uint32_t least = max(likely, nt_order_to_beat(leader));
        if (nt_group_leader()) {
            work->orders.to_beat = nt_order_to_beat(leader);
            work->orders.least_opened = least;
        }
        leader =
            nt_better(leader, nt_run_in_cluster(work, NT_TASK_RACE_CONTENDERS, view, window, 0));
        if (least <= nt_order_to_beat(leader)) {
            return leader.second;
        }
    }
}

/* In the first round each warp opens the block with its highest ceiling. The second deals out the
 * blocks that still have a chance. */
NT_INLINE nt_key nt_race_in_rounds(nt_work *work, nt_view view, nt_window window, nt_draw draw) {
    const bool plain = draw == NT_DRAW_PLAIN && view == nt_common_view(view);
    nt_record leader = {};
    NT_NO_UNROLL
    for (uint32_t to_beat = 0;;) {
        const bool second = to_beat != 0;
        if (nt_group_leader()) {
            work->orders.to_beat = to_beat;
            work->orders.draw = draw;
        }
        nt_have_task_done(work, plain ? NT_TASK_PLAIN_RACE : NT_TASK_ANY_RACE, view, window, 0);
        const nt_record best = nt_cluster_combine(
            nt_combine_array(work->of_warps, NT_WORKER_WARPS, NT_BEST_ENTRANT), NT_BEST_ENTRANT);
        leader = nt_better(leader, best);
        to_beat = nt_order_to_beat(leader);
        if (best.most < to_beat) {
            return leader.second;
        }
        if (NT_RARELY(second)) {
            return nt_race_contenders(work, view, window, leader, best.most);
        }
    }
}

NT_OUTLINE nt_key nt_run_race(nt_work *work, nt_view view, nt_window window, int32_t listed,
                              nt_draw draw) {
    if (!listed || listed > NT_WORKERS) {
        return nt_race_in_rounds(work, view, window, draw);
    }
    if (nt_group_leader()) {
        work->orders.draw = draw;
    }
    /* Every block has the whole list. */
    return nt_run_task(work, NT_TASK_RACE_LIST, view, window, listed).second;
}

NT_OUTLINE void nt_write_values(nt_work *work, nt_view view, nt_window window,
                                nt_rendering rendering, void *values, int32_t dtype) {
    if (nt_group_leader()) {
        work->orders.rendering = rendering;
        work->orders.output = values;
        work->orders.output_dtype = dtype;
    }
    nt_have_task_done(work, NT_TASK_WRITE, view, window, 0);
}

NT_OUTLINE void nt_write_mask(nt_work *work, nt_view view, nt_window window, uint32_t *mask) {
    nt_write_values(work, view, window, {}, mask, NEXTOK_U32);
}

#endif
