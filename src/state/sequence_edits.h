/* What a slot keeps for the samplers that look along its history, and how that follows the history.
 *
 * DRY, no_repeat_ngram_size and bad_words become *sequence edits*: a table of what each adds to a
 * token's value, with -inf for a ban. It is rebuilt whenever the history changes, so that a step
 * only reads it. They set bits in the token table's bitmap and never clear them, since a stale bit
 * only costs a lookup. Mirostat and adaptive-p leave a *trail* of their feedback, for rewind. */
#ifndef NT_STATE_SEQUENCE_EDITS_H
#define NT_STATE_SEQUENCE_EDITS_H

#include "state/repeats.h"
#include "state/thought.h"

/* ---- Edits ---- */

/* Whether entry `index` of the bad words is the last token of one whose others end the history. */
NT_INLINE bool nt_completes_bad_word(const int32_t *words, int32_t index, nt_tail tail) {
    if (words[index] < 0 || words[index + 1] >= 0) {
        return false;
    }
    for (int32_t back = 0; back < index && words[index - 1 - back] >= 0; back++) {
        if (back >= tail.length || words[index - 1 - back] != nt_back(tail, back)) {
            return false;
        }
    }
    return true;
}

/* For the group. Returns the number of bans. With a table of no capacity it does only that. */
NT_OUTLINE uint32_t nt_ban_bad_words(const nt_slot *slot, nt_token_table edits) {
    const nt_state *state = slot->state;
    const nt_sequence_rules *sequence = &state->rules.sequence;
    const int32_t *words = state->sequence.lists + sequence->breakers_length;
    const int64_t most = sequence->bad_words_see_prompt ? INT32_MAX : state->position;
    const nt_tail seen = nt_tail_of(slot, state, (int32_t)NT_MIN(most, INT32_MAX));
    uint64_t mine = 0;
    NT_GROUP_FOR(i, sequence->bad_words_length) {
        if (nt_completes_bad_word(words, i, seen)) {
            nt_add_sequence_edit(edits, words[i], NT_EDIT_BANS);
            mine++;
        }
    }
    uint64_t count = 0;
    nt_group_prefix(mine, &count);
    return (uint32_t)count;
}

/* Describes a scan of the slot as it is. With `enters` it enters its edits, and else counts them.
 */
NT_INLINE nt_repeat_scan nt_scan_of(const nt_slot *slot, bool advances, bool enters) {
    const nt_state *state = slot->state;
    const nt_sequence_rules *sequence = &state->rules.sequence;
    const nt_tail seen_by_dry = nt_tail_of(slot, state, sequence->dry_window);
    const nt_last_breaker breaker = state->breaker;
    nt_repeat_scan scan;
    scan.state = state;
    scan.tail = sequence->ngram_size ? nt_tail_of(slot, state, INT32_MAX) : seen_by_dry;
    scan.matches = state->sequence.matches;
    scan.edits = nt_sequence_table(slot, state);
    scan.edits.capacity = enters ? scan.edits.capacity : 0;
    scan.dry_length = seen_by_dry.length;
    scan.unbroken = breaker.back ? breaker.back - breaker.length : seen_by_dry.length;
    scan.allowed_length = sequence->dry_allowed_length;
    scan.ngram_size = sequence->ngram_size;
    scan.advances = advances;
    return scan;
}

/* For the group, after a scan that counted `repeats` edits. Gives the slot an empty table whose
 * size follows the edits, as the cost should, and enters the bad words. */
NT_OUTLINE void nt_open_edits(const nt_slot *slot, uint32_t repeats) {
    nt_token_table edits = nt_sequence_table(slot, slot->state);
    edits.capacity = 0;
    const uint32_t bans = nt_ban_bad_words(slot, edits);
    if (repeats + bans > 0) {
        edits.capacity = NT_CAPACITY_FOR(NT_MIN(repeats + bans, (uint32_t)edits.vocab));
        nt_clear(edits.entries, edits.capacity * (uint32_t)sizeof(nt_table_entry));
    }
    if (nt_group_leader()) {
        slot->state->sequence_capacity = edits.capacity;
    }
    nt_group_sync();
    if (bans > 0) {
        nt_ban_bad_words(slot, edits);
    }
}

/* For the group. Turns the lengths of repeats into penalties. */
NT_OUTLINE void nt_close_edits(const nt_slot *slot) {
    nt_group_sync();
    const nt_token_table edits = nt_sequence_table(slot, slot->state);
    NT_GROUP_FOR(i, (int32_t)edits.capacity) {
        const uint32_t edit = edits.entries[i].amount;
        if (edit) {
            edits.entries[i].amount =
                nt_float_bits(edit == NT_EDIT_BANS ? -INFINITY
                                                   : -nt_dry_penalty(&slot->state->rules.sequence,
                                                                     (int32_t)edit - 1));
        }
    }
}

/* ---- For the operations that change a slot ---- */

NT_INLINE float *nt_trail_at(const nt_slot *slot, const nt_state *state, int64_t index) {
    return &state->sequence.trail[(uint32_t)index & slot->ring_mask];
}

/* The feedback before the output token at `index`, or before the oldest one that is held. */
NT_INLINE float nt_feedback_at(const nt_slot *slot, const nt_state *state, int64_t index) {
    const int64_t held = NT_MAX(index, state->oldest);
    return state->rules.extras.steering && held < state->position ? *nt_trail_at(slot, state, held)
                                                                  : state->feedback;
}

/* Whether an edit could have depended on a token that the slot has dropped. */
NT_INLINE bool nt_edits_lack_tokens(const nt_state *state) {
    const nt_sequence_rules *sequence = &state->rules.sequence;
    const int64_t held = state->position - state->oldest;
    const bool dropped = state->oldest > -state->prompt_length;
    const bool dropped_from_words = sequence->bad_words_see_prompt ? dropped : state->oldest > 0;
    const bool lacks_marker = nt_has_budget(sequence) && !state->thought.length;
    return (dropped && (sequence->ngram_size || sequence->dry_window > held || lacks_marker)) ||
           (dropped_from_words && sequence->longest_bad_word - 1 > held);
}

/* For the group, after a change to a slot that has sequence state. Follows it in all but the
 * sequence edits. The output from `first_new` on was added under
 * the slot's feedback, which now becomes `feedback`. With `only_appended`, that is all that has
 * changed. */
NT_OUTLINE void nt_begin_following(const nt_slot *slot, int64_t first_new, bool only_appended,
                                   float feedback) {
    nt_group_sync();
    nt_state *state = slot->state;
    const nt_sequence_rules *sequence = &state->rules.sequence;
    const int64_t appended = only_appended ? state->position - first_new : 0;
    const int64_t first = NT_MAX(first_new, state->oldest);
    NT_GROUP_FOR(i,
                 state->rules.extras.steering ? (int32_t)NT_MAX(state->position - first, 0) : 0) {
        *nt_trail_at(slot, state, first + i) = state->feedback;
    }
    if (nt_has_budget(sequence)) {
        nt_follow_thought(slot);
    }
    nt_last_breaker breaker = {0, 0, 0};
    if (sequence->breakers_length) {
        breaker =
            nt_find_last_breaker(state, nt_tail_of(slot, state, sequence->dry_window), appended);
    }
    nt_group_sync();
    if (nt_group_leader()) {
        state->feedback = feedback;
        state->breaker = breaker;
        state->sequence_status = nt_edits_lack_tokens(state) ? NEXTOK_STATUS_TRUNCATED : 0;
    }
    nt_group_sync();
}

/* All of that, and the edits, by the group alone. */
NT_OUTLINE void nt_follow_history(const nt_slot *slot, int64_t first_new, bool only_appended,
                                  float feedback) {
    nt_begin_following(slot, first_new, only_appended, feedback);
    nt_repeat_scan scan =
        nt_scan_of(slot, only_appended && slot->state->position == first_new + 1, false);
    if (!scan.advances) {
        nt_find_matches(scan.tail, scan.matches);
    }
    const uint32_t repeats = nt_scan_in_group(&scan);
    nt_open_edits(slot, repeats);
    if (repeats > 0) {
        scan = nt_scan_of(slot, false, true);
        nt_scan_in_group(&scan);
    }
    nt_close_edits(slot);
}

#endif
