/* Finds the repeats at the end of a history, which DRY and no_repeat_ngram_size act on.
 *
 * The *match* at distance k is how many of the last tokens also stand k places earlier. A slot
 * keeps those that are not 0, so that after one more token only that token's earlier uses need
 * work. */
#ifndef NT_STATE_REPEATS_H
#define NT_STATE_REPEATS_H

#include "state/breakers.h"

/* While edits are collected, an edit's amount is this, or one more than the longest repeat. */
#define NT_EDIT_BANS UINT32_MAX

/* ---- Matches from scratch ---- */

/* Where the match at distance `start` ends, given that it reaches `end` at least. */
NT_INLINE int32_t nt_extend_match(nt_tail tail, int32_t start, int32_t end) {
    for (int32_t equal = NT_GROUP_SIZE; equal == NT_GROUP_SIZE; end += equal) {
        const int32_t mine = end + nt_group_rank();
        equal = nt_group_first(mine >= tail.length ||
                               nt_back(tail, mine) != nt_back(tail, mine - start));
    }
    return end;
}

/* Sets matches[k], for k from 1 to the tail's length, to how many of the last tokens also stand k
 * places earlier. This is the Z algorithm, a group's width at a time: [start, end) is the match
 * that reaches furthest, and inside it the tail has period `start`, so what is known of the first
 * period settles all but those matches that go on past `end`. Each of those moves `end`, so it is
 * linear.
 */
NT_INLINE void nt_find_matches(nt_tail tail, int32_t *matches) {
    int32_t start = 1;
    int32_t end = 0;
    for (int32_t next = 1; next <= tail.length;) {
        const int32_t k = next + nt_group_rank();
        const int32_t room = NT_MAX(end - k, 0);
        const int32_t phase = room ? k % start : 0;
        const int32_t known = phase ? NT_MIN(matches[phase], room) : room;
        const bool goes_on = known == room && k + known < tail.length &&
                             nt_back(tail, k + known) == nt_back(tail, known);
        const int32_t settled = nt_group_first(goes_on);
        if (nt_group_rank() < settled && k <= tail.length) {
            matches[k] = known;
        }
        next += settled;
        if (settled < NT_GROUP_SIZE) {
            start = next++;
            end = nt_extend_match(tail, start, NT_MAX(start, end) + 1);
            if (nt_group_leader()) {
                matches[start] = end - start;
            }
            nt_group_sync();
        }
    }
    nt_group_sync();
}

/* ---- From matches to edits ---- */

/* A look along a history for its repeats, which any number of threads can share. */
typedef struct nt_repeat_scan {
    const nt_state *state;
    nt_tail tail;
    int32_t *matches;
    nt_token_table edits; /* with no capacity, edits are only counted */
    int32_t dry_length;   /* of the part of the tail that DRY sees */
    int32_t unbroken;     /* the tokens after the last breaker: no repeat counts as longer */
    int32_t allowed_length;
    int32_t ngram_size;
    bool advances; /* the slot's matches are still those before the last token */
} nt_repeat_scan;

/* Distances that a thread looks at together, so that their loads are in flight at once. */
#define NT_SCAN_WIDTH 16

/* Bit i says whether the token at distance first + i * step is the last token too. */
NT_INLINE uint32_t nt_uses_of_last(nt_tail tail, int32_t first, int32_t step) {
    const int32_t last = nt_back(tail, 0);
    const uint32_t at = (tail.last - (uint32_t)first) & tail.ring_mask;
    uint32_t bits = 0;
    if (NT_GROUP_SIZE == 1 && at >= NT_SCAN_WIDTH && first + NT_SCAN_WIDTH <= tail.length) {
        const int32_t *run = tail.ring + at - (NT_SCAN_WIDTH - 1); /* in this form it vectorises */
        for (int32_t i = 0; i < NT_SCAN_WIDTH; i++) {
            bits += run[i] == last;
        }
        if (bits % NT_SCAN_WIDTH == 0) { /* none, as in most text, or all, as in a run */
            return bits ? (1U << NT_SCAN_WIDTH) - 1 : 0;
        }
        bits = 0;
    }
    NT_UNROLL
    for (int32_t i = 0; i < NT_SCAN_WIDTH; i++) {
        const int32_t k = first + i * step;
        bits |= (uint32_t)((nt_back(tail, k) == last) & (k < tail.length)) << i;
    }
    return bits;
}

/* The match at a distance at which the last token stands too. */
NT_INLINE int32_t nt_match_at(const nt_repeat_scan *scan, int32_t k) {
    const nt_tail tail = scan->tail;
    int32_t *match = &scan->matches[k];
    if (scan->advances) {
        const bool extends = k + 1 < tail.length && nt_back(tail, k + 1) == nt_back(tail, 1);
        *match = extends ? NT_MIN(*match + 1, tail.length - k) : 1;
    }
    return *match;
}

/* The edit that a match k places back gives the token after it, or 0. DRY spares a breaker too. */
NT_INLINE uint32_t nt_repeat_edit(const nt_repeat_scan *scan, int32_t k, int32_t match) {
    if (scan->ngram_size && match >= scan->ngram_size - 1) {
        return NT_EDIT_BANS;
    }
    const int32_t length = NT_MIN(NT_MIN(match, scan->dry_length - k), scan->unbroken);
    return k >= scan->dry_length || length < scan->allowed_length ? 0 : (uint32_t)length + 1;
}

NT_INLINE void nt_add_sequence_edit(nt_token_table edits, int32_t token, uint32_t edit) {
    uint32_t *amount = edits.capacity ? nt_table_place(edits, token, NT_ENTRY_BIAS) : NULL;
    if (amount) {
        nt_shared_max(amount, edit);
    }
}

/* Whether every token of the history is edited, even with no match before it. */
NT_INLINE bool nt_edits_without_match(const nt_sequence_rules *sequence) {
    return sequence->ngram_size == 1 || (sequence->dry_window && sequence->dry_allowed_length == 0);
}

/* One thread's share of a scan. Returns a bound on the edits that it makes. */
NT_INLINE uint32_t nt_scan_repeats(const nt_repeat_scan *scan, int32_t thread, int32_t threads) {
    const nt_tail tail = scan->tail;
    const uint32_t always =
        nt_edits_without_match(&scan->state->rules.sequence) ? (1U << NT_SCAN_WIDTH) - 1 : 0;
    uint32_t count = 0;
    int32_t last_token = -1; /* in a run of one token, every match would queue for the same edit */
    uint32_t last_edit = 0;
    NT_NO_UNROLL
    for (int32_t first = 1 + thread; first <= tail.length; first += NT_SCAN_WIDTH * threads) {
        const uint32_t uses = nt_uses_of_last(tail, first, threads);
        for (uint32_t bits = uses & (uses - 1); bits; bits &= bits - 1) {
            nt_expect(&scan->matches[first + nt_lowest_bit(bits) * threads]);
        }
        for (uint32_t bits = uses | always; bits; bits &= bits - 1) {
            const int32_t k = first + nt_lowest_bit(bits) * threads;
            const int32_t match = uses >> nt_lowest_bit(bits) & 1U ? nt_match_at(scan, k) : 0;
            const int32_t token = nt_back(tail, k - 1);
            const uint32_t edit = k <= tail.length ? nt_repeat_edit(scan, k, match) : 0;
            if (edit > (token == last_token ? last_edit : 0) &&
                (edit == NT_EDIT_BANS || !nt_is_lone_breaker(scan->state, token))) {
                nt_add_sequence_edit(scan->edits, token, edit);
                last_token = token;
                last_edit = edit;
                count++;
            }
        }
    }
    return count;
}

/* A whole scan, by the group. */
NT_OUTLINE uint32_t nt_scan_in_group(const nt_repeat_scan *scan) {
    uint64_t count = 0;
    nt_group_prefix(nt_scan_repeats(scan, nt_group_rank(), NT_GROUP_SIZE), &count);
    return (uint32_t)count;
}

#endif
