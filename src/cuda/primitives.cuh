/* The step's primitives, as the team runs them: it orders chores, and combines their results across
 * the workers and the crew. */
#ifndef NT_CUDA_PRIMITIVES_CUH
#define NT_CUDA_PRIMITIVES_CUH

#include "cuda/workers.cuh"

/* Above this, the difference of two logits could overflow and still matter to an estimate. */
#define NT_HOTTEST_ESTIMATE 1e6F

/* Raw logprobs list this many tokens at least, so that the drawn one's rank is mostly among them.
 */
#define NT_FEWEST_RAW_LISTED 32

/* The leader has written the chore's other arguments. */
NT_INLINE void nt_order_chore(nt_work *work, nt_chore chore) {
    if (nt_team_leader()) {
        work->orders.chore = chore;
    }
    __syncwarp();
    NT_ARRIVE(NT_BARRIER_ORDERED);
}

NT_INLINE void nt_await_chore(void) {
    __syncwarp();
    NT_WAIT(NT_BARRIER_DONE, NT_THREADS);
}

/* Runs a chore, and returns the block's own result. */
NT_INLINE nt_record nt_run_chore(nt_work *work, nt_chore chore, nt_view view, nt_window window,
                                 int32_t count) {
    __syncwarp();
    if (nt_team_leader()) {
        work->orders.view = view;
        work->orders.count = count;
        work->orders.window = window;
        work->queued = 0;
        work->staged = 0;
    }
    nt_order_chore(work, chore);
    nt_await_chore();
    const nt_record nothing = {};
    const nt_rule rule = nt_rule_of(chore);
    return rule == NT_MAX_MOST ? nothing : nt_combine_array(work->of_warps, NT_WORKER_WARPS, rule);
}

NT_INLINE nt_record nt_run_in_crew(nt_work *work, nt_chore chore, nt_view view, nt_window window,
                                   int32_t count) {
    return nt_crew_combine(nt_run_chore(work, chore, view, window, count), nt_rule_of(chore));
}

/* ---- The summary ---- */

NT_INLINE void nt_start_pass(nt_work *work, nt_pass pass) {
    __syncwarp();
    if (nt_team_leader()) {
        work->pass = pass;
    }
    nt_order_chore(work, NT_CHORE_STREAM);
}

NT_INLINE float nt_sums_factor(float temperature) {
    return __fdividef(NT_LOG2E, temperature);
}

NT_INLINE bool nt_is_estimable(const nt_row *row) {
    return !row->touched && !row->linear &&
           row->state.rules.sampling.cut_temperature < NT_HOTTEST_ESTIMATE;
}

NT_INLINE void nt_cancel_pass(nt_work *work) {
    atomicOr(&work->cancelled, 1U);
    nt_await_chore();
    if (nt_team_leader()) {
        work->cancelled = 0;
    }
}

NT_OUTLINE void nt_start_pass_for(nt_work *work, nt_view view, nt_wish wish) {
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

NT_INLINE void nt_summarise(nt_work *work, nt_view view, nt_wish wish) {
    const nt_row *row = &work->row;
    if (!work->streaming || row->allowed ||
        (wish == NT_WISH_MASS && work->pass.sums != wish && nt_is_estimable(row))) {
        nt_start_pass_for(work, view, wish);
    }
    /* A few raised tokens are looked up here while the row streams. */
    const int32_t places = nt_raise_count(row, view);
    const bool few = places <= NT_TEAM_SIZE && nt_most_raised(row, view) != INFINITY;
    float raised = 0.0F;
    int32_t token = -1;
    if (few && nt_team_rank() < places) {
        token = nt_raise_by_bias(row, view, nt_team_rank(), &raised);
    }
    const bool has_raw_bounds = wish == NT_WISH_RAW && nt_is_masked(row, view);
    nt_await_chore();
    const nt_record streamed = nt_combine_array(work->of_warps, NT_WORKER_WARPS, NT_MAX_MOST);
    const uint32_t before =
        wish == NT_WISH_RAW ? __reduce_add_sync(NT_ALL_LANES, streamed.tiebreak) : 0;
    const bool clean = streamed.most < nt_order(INFINITY) && !(view & NT_VIEW_INFINITE);
    if (nt_team_leader()) {
        nt_mail.found = 0;
        work->streaming = false;
        work->clean = clean;
        work->before_ranked = before;
        work->raw_view_at = has_raw_bounds ? work->layout.raw_bounds_at : 0;
    }
    if (NT_RARELY(!clean)) {
        nt_run_chore(work, NT_CHORE_REPAIR, view, {}, 0);
    }
    if (NT_RARELY(!few)) {
        nt_run_chore(work, NT_CHORE_RAISE, view, {}, places);
    } else if (token >= 0) {
        nt_raise_bound(work, token, raised);
    }
    __syncwarp();
}

NT_OUTLINE void nt_adapt_summary(nt_work *work) {
    const int32_t shift = work->layout.shift;
    NT_TEAM_FOR(entry, (nt_local_blocks(work) + (1 << shift) - 1) >> shift) {
        nt_summary[entry] =
            nt_order(nt_adapted_bound(&work->row.adaptation, nt_order_value(nt_summary[entry])));
    }
    __syncwarp();
}

NT_INLINE uint32_t nt_found(const nt_work *) {
    return nt_crew_found();
}

/* Adds up the tile sums, on the scale of `mass`. `most` is the order of the highest tile's top. */
NT_OUTLINE nt_record nt_add_tiles(const nt_work *work, float top, float factor) {
    nt_record mine = {};
    NT_TEAM_FOR(tile, work->tiles) {
        nt_add_tile(work, tile, top, factor, &mine);
    }
    return nt_crew_combine(nt_warp_combine(mine, NT_ADD_FIRST), NT_ADD_FIRST);
}

/* Every exponent that matters, here and in the exact mass, is below 64 and rounded a few times, so
 * each term errs by less than 2^-15; rounding masses to integers adds up to a half for each token.
 */
NT_INLINE bool nt_estimate_mass(nt_work *work, nt_measure mass, nt_range *range) {
    if (work->pass.sums != NT_WISH_MASS || !nt_is_estimable(&work->row)) {
        return false;
    }
    const nt_record all = nt_add_tiles(work, mass.top, mass.factor);
    if (all.most >= nt_order(INFINITY)) {
        return false;
    }
    const uint64_t error = (all.first >> 14) + (uint64_t)work->row.vocab;
    *range = {all.first - error, all.first + error};
    return true;
}

NT_INLINE bool nt_raw_softmax(nt_work *work, nt_softmax *softmax) {
    nt_record mine = {};
    NT_TEAM_FOR(tile, work->tiles) {
        mine.most = max(mine.most, nt_order(nt_tile_sums(work)[tile].top));
    }
    const uint32_t top = nt_crew_combine(nt_warp_combine(mine, NT_MAX_MOST), NT_MAX_MOST).most;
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
    *before = nt_crew_combine({work->before_ranked, 0, 0, 0, 0}, NT_ADD_FIRST).first;
    return true;
}

/* ---- Searching and summing ---- */

NT_OUTLINE nt_key nt_scan_for_first(nt_work *work, nt_view view, nt_window window) {
    return nt_run_in_crew(work, NT_CHORE_FIND_ENDS, view, window, 0).first;
}

NT_OUTLINE nt_key nt_last(nt_work *work, nt_view view, nt_window window) {
    const nt_record ends = nt_run_in_crew(work, NT_CHORE_FIND_ENDS, view, window, 0);
    return ends.first ? ~ends.second : 0;
}

/* Each warp opens its best block. That settles it unless edits left an unopened bound too high. */
NT_LEAF nt_key nt_first(nt_work *work, nt_view view, nt_window window) {
    const nt_record leaders = nt_run_in_crew(work, NT_CHORE_FIND_LEADERS, view, window, 0);
    const bool attained = !work->row.touched && work->layout.shift == 0 && nt_is_open_ended(window);
    const nt_window earlier = nt_window_before(window, leaders.first);
    if (!NT_RARELY(!attained && nt_order_key(leaders.most, 0) >= earlier.low)) {
        return leaders.first;
    }
    const nt_key better = nt_scan_for_first(work, view, earlier);
    return better ? better : leaders.first;
}

NT_OUTLINE nt_key nt_guess_floor(nt_work *work, nt_view view, int32_t count) {
    if (count > NT_MAX_GROUPS * 3 / 4 || count > nt_block_count(&work->row) / 2) {
        return 0;
    }
    nt_run_chore(work, NT_CHORE_GUESS, view, {}, count);
    return work->orders.window.low;
}

NT_OUTLINE int32_t nt_gather(nt_work *work, nt_view view, nt_window window) {
    nt_run_chore(work, NT_CHORE_GATHER, view, window, 0);
    return work->listed;
}

/* Whether the list then holds the row's first `count` tokens, or all of a row that has fewer. */
NT_INLINE bool nt_run_shortlist(nt_work *work, nt_view view, int32_t count, int32_t guess) {
    const nt_window live = nt_live_window(&work->row);
    nt_run_chore(work, NT_CHORE_SHORTLIST, view, live, guess);
    const int32_t listed = work->listed;
    return listed > 0 && listed <= NT_LIST_CAPACITY &&
           (listed >= count || work->orders.window.low == live.low);
}

NT_INLINE bool nt_draw_top_k_at_once(nt_work *work, nt_view view, nt_key *winner) {
    const int32_t top_k = work->row.state.rules.sampling.top_k;
    if (top_k > NT_LARGEST_FUSED_K ||
        !nt_run_shortlist(work, view, top_k, nt_guess_for(&work->row, view, top_k))) {
        return false;
    }
    *winner = nt_combine_array(work->of_warps, NT_WORKER_WARPS, NT_BEST_ENTRANT).second;
    return true;
}

NT_INLINE bool nt_list_raw_at_once(nt_work *work, int32_t count, nt_softmax *softmax,
                                   int32_t *listed) {
    if (count == 0 && work->pass.ranked >= 0) { /* the rank needs no list */
        return nt_raw_softmax(work, softmax);
    }
    if (count > NT_FEW_GROUPS / 2 ||
        !nt_run_shortlist(work, NT_VIEW_RAW, count, NT_MAX(count, NT_FEWEST_RAW_LISTED))) {
        return false;
    }
    const nt_record sum = nt_crew_combine(
        nt_combine_array(work->of_warps, NT_WORKER_WARPS, NT_ADD_FIRST), NT_ADD_FIRST);
    *softmax = {nt_mass_measure(false, nt_key_value(work->list.keys[0]), 1.0F), 1.0F,
                (float)sum.first};
    *listed = work->listed;
    return sum.most < nt_order(INFINITY);
}

NT_OUTLINE uint64_t nt_sum(nt_work *work, nt_view view, nt_window window, nt_measure measure) {
    if (nt_team_leader()) {
        work->orders.measure = measure;
    }
    return nt_run_in_crew(work, NT_CHORE_SUM, view, nt_weighty_window(window, measure), 0).first;
}

NT_OUTLINE nt_window nt_fill_histogram(nt_work *work, nt_view view, nt_window window,
                                       nt_measure measure) {
    if (nt_team_leader()) {
        work->orders.measure = measure;
    }
    const nt_record seen =
        nt_run_in_crew(work, NT_CHORE_HISTOGRAM, view, window, nt_bucket_shift(window));
    if (nt_crew_teams() > 1) {
        nt_crew_sync();
        nt_run_chore(work, NT_CHORE_MERGE_HISTOGRAMS, view, window, 0);
        nt_trade({}, sizeof work->histogram.measures + sizeof work->histogram.counts);
    }
    return {~seen.second, seen.first};
}

/* The rounds after the first, given its result. The second deals the blocks that still have a
 * chance out to the warps. If they are too many for that, a third scans them all. */
NT_OUTLINE nt_key nt_finish_race(nt_work *work, nt_view view, nt_window window, uint64_t score,
                                 nt_key key, uint32_t tiebreak) {
    nt_record leader = {score, key, tiebreak, 0, 0};
    NT_UNROLL
    for (int32_t round = 2; round <= 3; round++) {
        if (nt_team_leader()) {
            work->orders.to_beat = nt_order(nt_ceiling_to_beat(nt_record_score(leader)));
        }
        const nt_record best = nt_run_in_crew(
            work, round == 2 ? NT_CHORE_RACE_LEADERS : NT_CHORE_RACE_CONTENDERS, view, window, 0);
        leader = nt_beats(nt_record_entrant(best), nt_record_entrant(leader)) ? best : leader;
        if (best.most < nt_order(nt_ceiling_to_beat(nt_record_score(leader)))) {
            break;
        }
    }
    return leader.second;
}

/* In the first round each warp opens the block with its highest ceiling. */
NT_LEAF nt_key nt_run_race(nt_work *work, nt_view view, nt_window window, int32_t listed,
                           nt_draw draw) {
    __syncwarp();
    if (nt_team_leader()) {
        work->orders.to_beat = 0;
        work->orders.draw = draw;
    }
    listed = listed <= NT_WORKERS ? listed : 0;
    const nt_record of_block = nt_run_chore(work, NT_CHORE_RACE_LEADERS, view, window, listed);
    if (listed) { /* every block has the whole list */
        return of_block.second;
    }
    const nt_record leader = nt_crew_combine(of_block, NT_BEST_ENTRANT);
    return leader.most < nt_order(nt_ceiling_to_beat(nt_record_score(leader)))
               ? leader.second
               : nt_finish_race(work, view, window, leader.first, leader.second, leader.tiebreak);
}

NT_OUTLINE void nt_write_values(nt_work *work, nt_view view, nt_window window,
                                nt_rendering rendering, void *values, int32_t dtype) {
    if (nt_team_leader()) {
        work->orders.rendering = rendering;
        work->orders.output = values;
        work->orders.output_dtype = dtype;
    }
    nt_run_chore(work, NT_CHORE_WRITE, view, window, 0);
}

NT_OUTLINE void nt_write_mask(nt_work *work, nt_view view, nt_window window, uint32_t *mask) {
    nt_write_values(work, view, window, {}, mask, NEXTOK_U32);
}

#endif
