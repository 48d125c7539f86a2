/* A slot: one request's parameters and history, and how single tokens come and go.
 *
 * History is indexed from the first output token, so the prompt has negative indices and the next
 * token's index is the position. The ring holds the indices from `oldest` up to the position. */
#ifndef NT_CORE_SLOT_H
#define NT_CORE_SLOT_H

#include "core/notes.h"
#include "core/shaping.h"

typedef enum nt_phase {
    NT_STOPPED = 0,
    NT_RUNNING,
    NT_SPOILED /* started from device memory that held a bad token id */
} nt_phase;

/* What a request's parameters come to. */
typedef struct nt_rules {
    nt_sampling sampling;
    nt_editing editing;
    int64_t min_tokens;
    int32_t bias_count;
    int32_t stop_count;
    bool restricted; /* to the slot's allowed tokens */
    bool uses_annex; /* it marks or steers */
    nt_shaping shaping;
    nt_marking marking;
    uint32_t fingerprint; /* on a shard */
} nt_rules;

/* A slot's room for core/annex.h, allocated when a request first needs it. The arrays are in this
 * order. */
typedef struct nt_annex {
    float *trail;            /* the feedback before each output token, indexed as the ring is */
    uint32_t *lone_breakers; /* bitmaps of the whole vocabulary */
    uint32_t *breaker_heads; /* the first tokens of longer breakers */
    int32_t *sequences;      /* the longer breakers, the lone ones, then the bad words */
    int32_t *matches;
    nt_note *marks;
} nt_annex;

typedef struct __attribute__((aligned(16))) nt_state {
    uint64_t seed;
    int64_t position;
    int64_t prompt_length; /* dropped tokens included */
    int64_t oldest;
    nt_phase phase;
    uint32_t finished_rows; /* of a request whose rows run at once; 0 between calls */
    uint32_t mark_capacity; /* 0 if no token has a mark */
    uint32_t marks_status;
    nt_rules rules;
    float feedback; /* mirostat's mu, or adaptive-p's average */
    nt_annex annex;
} nt_state;

typedef struct nt_slot {
    nt_state *state;
    nextok_bias *bias;
    int32_t *stops;
    uint32_t *allowed;
    int32_t *ring;
    nt_notes notes;
    uint32_t ring_mask;
    int32_t max_history;
} nt_slot;

/* The part of a bitmap that is for negative local ids. */
#define NT_LEAD_BYTES (NT_ROW_ALIGNMENT / 8)

/* All of a sampler's slots. The states are side by side; the rest of a slot is its body. */
typedef struct nt_slots {
    nt_state *states;
    char *bodies;
    int32_t count;
    int32_t max_history;
    uint32_t ring_mask; /* the ring's length, a power of two, less one */
    uint32_t note_capacity;
    nt_columns own;
    /* Bytes, in multiples of 16. The bias list is at offset 0. Each bitmap has NT_LEAD_BYTES in
     * front of its offset. */
    uint32_t body_size;
    uint32_t stops_at, allowed_at, ring_at, touched_at, notes_at;
} nt_slots;

NT_INLINE nt_slot nt_slot_at(const nt_slots *slots, int64_t index) {
    char *body = slots->bodies + (size_t)index * slots->body_size;
    nt_slot slot;
    slot.state = &slots->states[index];
    slot.bias = (nextok_bias *)body;
    slot.stops = (int32_t *)(body + slots->stops_at);
    slot.allowed = (uint32_t *)(body + slots->allowed_at);
    slot.ring = (int32_t *)(body + slots->ring_at);
    slot.notes.touched = (uint32_t *)(body + slots->touched_at);
    slot.notes.table = (nt_note *)(body + slots->notes_at);
    slot.notes.capacity = slots->note_capacity;
    slot.notes.own = slots->own;
    slot.ring_mask = slots->ring_mask;
    slot.max_history = slots->max_history;
    return slot;
}

NT_INLINE nt_notes nt_marks_of(const nt_slot *slot, const nt_state *state) {
    nt_notes marks = slot->notes;
    marks.table = state->annex.marks;
    marks.capacity = state->mark_capacity;
    return marks;
}

NT_INLINE int32_t *nt_history_at(const nt_slot *slot, int64_t index) {
    return &slot->ring[(uint32_t)index & slot->ring_mask];
}

/* The first index that the penalties should see. */
NT_INLINE int64_t nt_first_needed(const nt_state *state) {
    const nt_editing *editing = &state->rules.editing;
    if (!editing->counts_output) {
        return state->position;
    }
    const int64_t start = editing->counts_prompt ? -state->prompt_length : 0;
    const int64_t window_start = state->position - editing->penalty_window;
    return editing->penalty_window == INT32_MAX ? start : NT_MAX(start, window_start);
}

/* The notes count the history from this index on. */
NT_INLINE int64_t nt_first_counted(const nt_state *state) {
    const int64_t needed = nt_first_needed(state);
    return NT_MAX(needed, state->oldest);
}

NT_INLINE bool nt_bans_stops(const nt_state *state) {
    return state->rules.stop_count > 0 && state->position < state->rules.min_tokens;
}

/* A request that has no use for notes never clears, fills or reads them. */
NT_INLINE bool nt_keeps_notes(const nt_rules *rules) {
    return rules->editing.edits != 0 || (rules->stop_count > 0 && rules->min_tokens > 0);
}

NT_INLINE nt_note_kind nt_history_kind(int64_t index) {
    return index < 0 ? NT_NOTE_PROMPT : NT_NOTE_OUTPUT;
}

NT_INLINE void nt_count_in(const nt_slot *slot, int64_t index) {
    nt_notes_add(slot->notes, *nt_history_at(slot, index), nt_history_kind(index), 1);
}

NT_INLINE void nt_count_out(const nt_slot *slot, int64_t index) {
    nt_notes_remove(slot->notes, *nt_history_at(slot, index), nt_history_kind(index));
}

/* Moves the end of the history, which drops the oldest tokens if they no longer fit. */
NT_INLINE void nt_set_position(const nt_slot *slot, nt_state *state, int64_t position) {
    const int64_t oldest = NT_MAX(state->oldest, position - slot->max_history);
    state->position = position;
    state->oldest = NT_MIN(oldest, position);
}

/* For one thread, as is nt_pop. `state` is its copy of the slot's; both are brought up to date. */
NT_INLINE void nt_push(const nt_slot *slot, nt_state *state, int32_t token) {
    const int64_t index = state->position;
    const bool counts = state->rules.editing.counts_output;
    const int64_t was_counted = counts ? nt_first_counted(state) : 0;
    nt_set_position(slot, state, index + 1);
    if (counts) {
        if (NT_RARELY(nt_first_counted(state) > was_counted)) {
            nt_count_out(slot, was_counted); /* before the new token takes its place in the ring */
        }
        nt_notes_add(slot->notes, token, NT_NOTE_OUTPUT, 1);
    }
    *nt_history_at(slot, index) = token;
    slot->state->position = state->position;
    slot->state->oldest = state->oldest;
}

/* The last output token is still held. */
NT_INLINE void nt_pop(const nt_slot *slot, nt_state *state) {
    const int64_t was_counted = nt_first_counted(state);
    nt_set_position(slot, state, state->position - 1);
    if (state->rules.editing.counts_output) {
        nt_count_out(slot, state->position);
        if (nt_first_counted(state) < was_counted) {
            nt_count_in(slot, was_counted - 1);
        }
    }
    slot->state->position = state->position;
}

#endif
