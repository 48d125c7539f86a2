/* The rounds that decide a row's token, and its kept set where the call needs that. */
#ifndef NT_SHARD_DRAW_H
#define NT_SHARD_DRAW_H

#include "shard/search.h"
#include "step/step.h"

NT_INLINE const nt_rules *nt_rules_of(const nt_part *part) {
    return &part->work->row.state.rules;
}

NT_INLINE nt_needs nt_part_needs(const nt_part *part) {
    return nt_needs_of(part->job->form, &nt_rules_of(part)->sampling);
}

/* How many leading tokens decide the row, or 0 if its records do. */
NT_INLINE int32_t nt_leaders_needed(const nt_part *part) {
    const nt_needs needs = nt_part_needs(part);
    return needs.shapes || needs.cuts ? nt_offered_count(nt_rules_of(part)) : needs.only_first;
}

/* The next four serve a row that is decided by records. */
NT_INLINE bool nt_cuts_by(const nt_part *part, uint32_t cut) {
    return nt_plan_has(nt_part_needs(part).cuts, cut);
}

NT_INLINE nt_window nt_min_p_window(const nt_part *part, nt_key first) {
    const nt_window live = nt_live_window(&part->work->row);
    return nt_cuts_by(part, NT_MIN_P)
               ? nt_window_at_least(
                     live, nt_min_p_floor(&nt_rules_of(part)->sampling, false, nt_key_value(first)))
               : live;
}

/* What top-k counts in, and what top-p weighs unless it follows top-k. */
NT_INLINE nt_window nt_uncut_window(const nt_part *part) {
    return NT_PLAN_STEP(nt_part_needs(part).cuts) == NT_MIN_P
               ? nt_min_p_window(part, part->findings.first)
               : nt_live_window(&part->work->row);
}

NT_INLINE nt_measure nt_cut_mass(const nt_part *part) {
    return nt_mass_measure(false, nt_key_value(part->findings.first),
                           nt_rules_of(part)->sampling.cut_temperature);
}

/* Top-k's end is looked for among all live tokens, since the first digit is due before min-p's
 * floor is known. If it lies below that floor, top-k cuts nothing. */
NT_INLINE nt_search nt_top_k_search(const nt_part *part) {
    const nt_needs needs = nt_part_needs(part);
    const bool needed = !nt_leaders_needed(part) && nt_cuts_by(part, NT_TOP_K) &&
                        (needs.exact || nt_top_p_follows_k(needs.cuts));
    return nt_search_for(needed ? (uint64_t)nt_rules_of(part)->sampling.top_k : 0);
}

/* ---- NT_OFFER ---- */

/* Never 0. Ranks that disagree about it would misread each other's messages. */
NT_INLINE uint32_t nt_row_check(const nt_row *row) {
    const nt_words request = {row->state.rules.fingerprint, nt_float_bits(row->state.feedback),
                              (uint32_t)row->state.position, (uint32_t)row->noise_position};
    return nt_philox(request, row->state.seed).x | 1U;
}

/* Writes the rank's records, and returns how many. Without cuts only the best is of use. */
NT_INLINE int32_t nt_put_records(nt_part *part, nt_key first) {
    const nt_needs needs = nt_part_needs(part);
    const int32_t most = !needs.draws ? 0 : needs.cuts ? NT_MOST_RECORDS : 1;
    nt_window window = nt_min_p_window(part, first); /* the row's floor is no lower than this */
    int32_t count = 0;
    for (; count < most && window.low <= first; count++) {
        const nt_key winner = nt_part_race(part, window);
        if (nt_team_leader()) {
            nt_put_entry(part, count, winner);
        }
        window = nt_window_before(window, winner);
    }
    return count;
}

NT_OUTLINE void nt_write_offer(nt_part *part) {
    const nt_window live = nt_live_window(&part->work->row);
    const nt_view full = nt_full_view(&part->work->row);
    uint32_t early = 0;
    uint32_t late = 0;
    nt_key first = 0;
    for (nt_view view = full; !part->open || view != part->view;) {
        late = nt_open_part(part, view);
        early = (view ^ full) & NT_VIEW_NO_STOPS ? early : late;
        first = nt_part_first(part, live);
        view = nt_next_view(view, late, first != 0);
    }
    int32_t count = 0;
    if (first && !nt_stops_at_edits(part->job->form)) {
        const int32_t leaders = nt_leaders_needed(part);
        count = leaders ? nt_put_leaders(part, live, leaders) : nt_put_records(part, first);
    }
    part->findings.search = nt_top_k_search(part);
    if (part->findings.search.goal) {
        nt_put_digit(part, live, nt_count_measure());
    }
    nt_put_header(part, first, early << NT_EARLY_SHIFT | late << NT_LATE_SHIFT, count);
}

/* The merged list is the whole of what the cuts look at, so the step's own make them. */
NT_OUTLINE void nt_decide_from_leaders(nt_part *part, int32_t leaders) {
    nt_work *work = part->work;
    nt_findings *findings = &part->findings;
    const nt_rules *rules = nt_rules_of(part);
    const nt_needs needs = nt_part_needs(part);
    nt_kept kept = nt_keep_all(work, findings->view);
    nt_keep_listed(work, &kept, nt_merge_leaders(part, findings->view, leaders));
    if (!kept.listed) {
        return;
    }
    kept = nt_make_shaped_cuts(work, kept, needs.shapes ? rules->shaping.cuts : needs.cuts);
    findings->kept = needs.only_first ? nt_window_down_to(kept.window, kept.first) : kept.window;
    findings->first = kept.first;
    findings->temperature = rules->sampling.temperature;
    findings->chosen =
        needs.draws ? nt_race_keys(part, work->list.keys, kept.listed, kept.window, 0) : kept.first;
    if (rules->shaping.steering) {
        findings->next_feedback =
            nt_steered(&rules->shaping, work->row.state.feedback, nt_steering_softmax(work, kept),
                       nt_key_value(findings->chosen));
    }
}

/* The winner among the row's tokens from `low` up; 0 if a rank's records end before they tell. */
NT_INLINE nt_key nt_next_record(const nt_part *part, nt_key low) {
    nt_entrant best = nt_nobody();
    bool unknown = false;
    NT_TEAM_FOR(rank, nt_ranks(part)) {
        const int32_t count = nt_get_count(part, rank, part->findings.view, NT_MOST_RECORDS);
        nt_key key = 0;
        for (int32_t i = 0; i < count && key < low; i++) {
            key = nt_get_entry(part, rank, i);
        }
        unknown |= key < low && nt_get_first(part, rank, part->findings.view) >= low;
        best = key >= low ? nt_challenge(part, best, key) : best;
    }
    return nt_team_any(unknown) ? 0 : nt_team_winner(best);
}

NT_INLINE void nt_note_record(nt_part *part, nt_key key) {
    if (nt_team_leader()) {
        part->progress->records[part->findings.records] = key;
    }
    part->findings.records++;
}

NT_OUTLINE void nt_merge_records(nt_part *part) {
    nt_findings *findings = &part->findings;
    findings->kept = nt_min_p_window(part, findings->first);
    if (!nt_part_needs(part).draws) {
        findings->chosen = findings->first;
    } else if (!nt_cuts_by(part, NT_TOP_K) && !nt_cuts_by(part, NT_TOP_P)) {
        findings->chosen = nt_next_record(part, findings->kept.low);
    } else {
        for (nt_key key = nt_next_record(part, findings->kept.low);
             key && findings->records < NT_MOST_RECORDS; key = nt_next_record(part, key + 1)) {
            nt_note_record(part, key);
        }
    }
}

/* The chosen token's logit, from the entry that it came in. */
NT_INLINE float nt_offered_logit(const nt_part *part) {
    const nt_sharding *sharding = nt_sharding_of(part);
    uint64_t bits = 0;
    for (int32_t rank = 0; rank < nt_ranks(part); rank++) {
        NT_TEAM_FOR(i, nt_get_count(part, rank, part->findings.view, NT_LONGEST_OFFER)) {
            if (nt_get_entry(part, rank, i) == part->findings.chosen) {
                bits = nt_get(part, rank, nt_entry_at(sharding, NT_OFFER, i + 1) - NT_WORD_HALVES,
                              NT_WORD_HALVES);
            }
        }
    }
    return nt_bits_float((uint32_t)nt_team_max(bits));
}

/* Returns the row's flags, or BAD_SLOT if the ranks do not have the same request. */
NT_INLINE uint32_t nt_agree_on_status(const nt_part *part) {
    const nt_row *row = &part->work->row;
    const bool early = part->findings.view & NT_VIEW_NO_STOPS;
    const uint32_t check = nt_row_check(row);
    uint32_t status = 0;
    for (int32_t rank = 0; rank < nt_ranks(part); rank++) {
        const uint64_t flags = nt_get(part, rank, NT_AT_VIEW, 1);
        status |= (uint32_t)(flags >> (early ? NT_EARLY_SHIFT : NT_LATE_SHIFT)) &
                  (NEXTOK_STATUS_NAN | NEXTOK_STATUS_INF);
        if (nt_get(part, rank, NT_AT_CHECK, NT_WORD_HALVES) != check) {
            return NEXTOK_STATUS_BAD_SLOT;
        }
    }
    return status;
}

NT_OUTLINE void nt_read_offer(nt_part *part) {
    nt_findings *findings = &part->findings;
    const nt_sharding *sharding = nt_sharding_of(part);
    memset(findings, 0, sizeof *findings);
    findings->view = nt_full_view(&part->work->row);
    findings->first = nt_agree_on_view(part, &findings->view);
    findings->status = nt_agree_on_status(part);
    findings->kept = nt_live_window(&part->work->row);
    findings->temperature = nt_rules_of(part)->sampling.temperature;
    if (!findings->first || findings->status == NEXTOK_STATUS_BAD_SLOT) {
        findings->first = 0;
        return;
    }
    const int32_t leaders = nt_leaders_needed(part);
    if (nt_stops_at_edits(part->job->form)) {
        findings->chosen = findings->first;
    } else if (leaders) {
        nt_decide_from_leaders(part, leaders);
    } else {
        nt_merge_records(part);
    }
    if (findings->chosen && nt_entries_have_logits(sharding, NT_OFFER)) {
        findings->logit = nt_offered_logit(part);
    } else if (findings->chosen && sharding->needs_logit) {
        nt_note_record(part, findings->chosen);
    }
    findings->search = nt_top_k_search(part);
    if (findings->search.goal) {
        nt_get_digit(part);
    }
    nt_team_sync();
}

/* ---- NT_WEIGH ---- */

NT_INLINE bool nt_awaits_top_p(const nt_part *part) {
    return !nt_leaders_needed(part) && nt_cuts_by(part, NT_TOP_P);
}

NT_OUTLINE void nt_write_weighing(nt_part *part) {
    const nt_sharding *sharding = nt_sharding_of(part);
    const bool weighs = nt_awaits_top_p(part);
    const bool counts = !part->findings.chosen && nt_cuts_by(part, NT_TOP_K);
    const nt_measure mass = nt_cut_mass(part);
    nt_put_once(part, 0, NT_LONG_HALVES,
                weighs ? nt_part_sum(part, nt_uncut_window(part), mass) : 0);
    for (int32_t i = 0; i < part->findings.records; i++) {
        const nt_key key = part->progress->records[i];
        const nt_window before = nt_window_before(nt_live_window(&part->work->row), key);
        const bool leads = key == part->findings.first;
        const int32_t at = nt_weighing_at(sharding, i);
        nt_put_once(part, at, NT_LONG_HALVES,
                    weighs && !leads ? nt_part_sum(part, before, mass) : 0);
        nt_put_once(part, at + NT_LONG_HALVES, sharding->count_halves,
                    counts && !leads ? nt_part_sum(part, before, nt_count_measure()) : 0);
        if (sharding->needs_logit) { /* all but its owner send 0, so that the sum is the logit */
            const bool owns = nt_owns(nt_own(part), nt_key_token(key));
            nt_put_once(part, at + NT_LONG_HALVES + sharding->count_halves, NT_WORD_HALVES,
                        owns ? nt_float_bits(nt_own_logit(part, nt_key_token(key))) : 0);
        }
    }
}

NT_OUTLINE void nt_read_weighing(nt_part *part) {
    const nt_sharding *sharding = nt_sharding_of(part);
    const int32_t ranks = nt_ranks(part);
    const uint64_t top_k = (uint64_t)nt_rules_of(part)->sampling.top_k;
    part->findings.total = nt_get_sum(part, ranks, 0, NT_LONG_HALVES);
    NT_TEAM_FOR(i, part->findings.records) {
        const int32_t at = nt_weighing_at(sharding, i);
        const uint64_t count = nt_get_sum(part, ranks, at + NT_LONG_HALVES, sharding->count_halves);
        part->progress->mass_before[i] =
            top_k && count >= top_k ? UINT64_MAX : nt_get_sum(part, ranks, at, NT_LONG_HALVES);
        part->progress->logits[i] = nt_bits_float(
            (uint32_t)nt_get_sum(part, sharding->needs_logit ? ranks : 0,
                                 at + NT_LONG_HALVES + sharding->count_halves, NT_WORD_HALVES));
    }
    nt_team_sync();
}

NT_INLINE uint64_t nt_top_p_goal(const nt_part *part) {
    return nt_nucleus_mass(nt_rules_of(part)->sampling.top_p, part->findings.total);
}

/* The token is the best record that the cuts keep. Top-p's total is known. */
NT_INLINE void nt_choose_record(nt_part *part) {
    const uint64_t goal = nt_awaits_top_p(part) ? nt_top_p_goal(part) : 1;
    for (int32_t i = 0; i < part->findings.records; i++) {
        if (part->progress->mass_before[i] < goal) {
            part->findings.chosen = part->progress->records[i];
            part->findings.logit = part->progress->logits[i];
            return;
        }
    }
}

/* ---- The ends of top-k and top-p ---- */

/* For NT_LAST_COUNT: the mass of the values above those that are still in question. */
NT_INLINE void nt_put_mass_above(nt_part *part) {
    const nt_window above =
        nt_window_before(nt_uncut_window(part), nt_order_key(part->findings.search.high, 0));
    nt_put_once(part, 0, NT_LONG_HALVES,
                nt_awaits_top_p(part) ? nt_part_sum(part, above, nt_cut_mass(part)) : 0);
}

/* Each of the last digit's buckets is one value, so their counts give their mass. */
NT_INLINE uint64_t nt_mass_of_top_k(const nt_part *part, int32_t bucket) {
    const nt_search search = part->findings.search;
    uint64_t mine = 0;
    uint64_t mass = 0;
    NT_TEAM_FOR(i, bucket + 1) {
        const uint64_t count = i < bucket ? part->work->list.keys[i] : search.goal;
        const float value = nt_order_value(search.high + (uint32_t)(bucket - i));
        mine += count ? count * nt_measure_of(nt_cut_mass(part), value) : 0;
    }
    nt_team_prefix(mine, &mass);
    return mass + nt_get_sum(part, nt_ranks(part), 0, NT_LONG_HALVES);
}

NT_OUTLINE void nt_finish_top_k(nt_part *part, int32_t bucket) {
    nt_findings *findings = &part->findings;
    const nt_needs needs = nt_part_needs(part);
    if (nt_order_key(findings->search.high, 0) < nt_uncut_window(part).low) {
        return;
    }
    if (nt_top_p_follows_k(needs.cuts)) {
        findings->total = nt_mass_of_top_k(part, bucket);
    }
    if (needs.exact) {
        const nt_key low =
            nt_end_search(part, bucket, nt_live_window(&part->work->row), nt_count_measure());
        findings->kept = nt_window_down_to(findings->kept, low);
    }
}

#endif
