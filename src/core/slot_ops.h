/* The operations that change a slot outside a step. One team runs each. */
#ifndef NT_CORE_SLOT_OPS_H
#define NT_CORE_SLOT_OPS_H

#include "core/column.h"
#include "core/slot.h"

/* Token ids at any stride, among which negative ones are padding. */
typedef struct nt_ids {
    const char *data;
    int64_t stride; /* in bytes */
    int32_t dtype;  /* NEXTOK_ABSENT: not given */
    int32_t length;
} nt_ids;

NT_INLINE int64_t nt_id_at(nt_ids ids, int32_t index) {
    return index < ids.length ? nt_load_integer(ids.data + index * ids.stride, ids.dtype) : -1;
}

/* How many ids are not padding, or -1 if one is past the vocabulary. */
NT_OUTLINE int32_t nt_count_ids(nt_ids ids, int32_t vocab) {
    int32_t count = 0;
    bool bad = false;
    for (int32_t base = 0; base < ids.length; base += NT_TEAM_SIZE) {
        const int64_t id = nt_id_at(ids, base + nt_team_rank());
        bad |= id >= vocab;
        count += nt_team_count(id >= 0);
    }
    return nt_team_any(bad) ? -1 : count;
}

/* Writes the ids to the history from `index` on, but for those before `oldest`. */
NT_OUTLINE void nt_store_ids(const nt_slot *slot, nt_ids ids, int64_t index, int64_t oldest) {
    for (int32_t base = 0; base < ids.length; base += NT_TEAM_SIZE) {
        const int64_t id = nt_id_at(ids, base + nt_team_rank());
        uint64_t stored = 0;
        const int64_t mine = index + (int64_t)nt_team_prefix(id >= 0, &stored);
        if (id >= 0 && mine >= oldest) {
            *nt_history_at(slot, mine) = (int32_t)id;
        }
        index += (int64_t)stored;
    }
}

/* Sixteen bytes, to clear and copy a slot's arrays by. */
typedef struct __attribute__((aligned(16), may_alias)) nt_bulk {
    uint32_t words[4];
} nt_bulk;

NT_INLINE void nt_clear(void *memory, uint32_t bytes) {
    const nt_bulk zero = {{0, 0, 0, 0}};
    NT_TEAM_FOR(i, (int32_t)(bytes / sizeof(nt_bulk))) {
        ((nt_bulk *)memory)[i] = zero;
    }
}

/* Makes `state` the slot's, and rebuilds the notes to match. */
NT_OUTLINE void nt_commit_state(const nt_slots *slots, const nt_slot *slot, const nt_state *state) {
    nt_team_sync();
    if (nt_team_leader()) {
        *slot->state = *state;
    }
    if (state->phase != NT_RUNNING || !nt_keeps_notes(&state->rules)) {
        return;
    }
    nt_clear(slot->notes.touched, slots->body_size - slots->touched_at);
    nt_team_sync();
    NT_TEAM_FOR(i, state->rules.bias_count) {
        const nextok_bias bias = slot->bias[i];
        nt_notes_add(slot->notes, bias.token, NT_NOTE_BIAS, nt_float_bits(bias.value));
    }
    NT_TEAM_FOR(i, state->rules.min_tokens > 0 ? state->rules.stop_count : 0) {
        nt_notes_add(slot->notes, slot->stops[i], NT_NOTE_STOP, 1);
    }
    const int64_t first = nt_first_counted(state);
    NT_TEAM_FOR(i, (int32_t)(state->position - first)) {
        nt_count_in(slot, first + i);
    }
}

/* ---- start, update, fork and stop ---- */

/* Makes a slot from parts that are given, and otherwise from those of a source slot. */
typedef struct nt_command {
    int32_t slot;
    int32_t source; /* -1: the slot starts empty */
    nt_phase phase; /* of a slot that starts empty */
    bool has_rules;
    bool has_seed;
    nt_rules rules;
    uint64_t seed;
    const nextok_bias *bias;
    const int32_t *stops;
    const uint32_t *allowed; /* a bitmap */
    nt_ids prompt;
    nt_ids output;
    int64_t dropped_prompt;
    int64_t dropped_output;
} nt_command;

NT_INLINE void nt_copy_body(const nt_slots *slots, int32_t source, int32_t destination) {
    const nt_bulk *from = (const nt_bulk *)nt_slot_at(slots, source).bias;
    nt_bulk *to = (nt_bulk *)nt_slot_at(slots, destination).bias;
    NT_TEAM_FOR(i, (int32_t)(slots->touched_at / sizeof(nt_bulk))) { /* the notes are rebuilt */
        to[i] = from[i];
    }
    nt_team_sync();
}

NT_INLINE void nt_store_lists(const nt_slot *slot, const nt_command *command, int32_t vocab) {
    NT_TEAM_FOR(i, command->rules.bias_count) {
        slot->bias[i] = command->bias[i];
    }
    NT_TEAM_FOR(i, command->rules.stop_count) {
        slot->stops[i] = command->stops[i];
    }
    NT_TEAM_FOR(i, command->rules.restricted ? NT_CEIL_DIV(vocab, NT_BLOCK) : 0) {
        slot->allowed[i] = command->allowed[i];
    }
}

/* Replaces the prompt, the output or both. What is held stays one run that ends at the position. */
NT_INLINE void nt_store_history(const nt_slot *slot, nt_state *state, const nt_command *command,
                                int32_t vocab) {
    const int32_t prompt = nt_count_ids(command->prompt, vocab);
    const int32_t output = nt_count_ids(command->output, vocab);
    if (prompt < 0 || output < 0) {
        state->phase = NT_SPOILED;
        return;
    }
    int64_t position = state->position;
    if (command->output.dtype != NEXTOK_ABSENT) {
        position = command->dropped_output + output;
        state->oldest =
            command->dropped_output ? command->dropped_output : NT_MIN(state->oldest, 0);
    }
    if (command->prompt.dtype != NEXTOK_ABSENT) {
        state->prompt_length = command->dropped_prompt + prompt;
        state->oldest = state->oldest > 0 ? state->oldest : -prompt;
    }
    nt_set_position(slot, state, position);
    nt_store_ids(slot, command->prompt, -prompt, state->oldest);
    nt_store_ids(slot, command->output, command->dropped_output, state->oldest);
}

NT_INLINE void nt_run_command(const nt_slots *slots, const nt_command *command, int32_t vocab) {
    const nt_slot slot = nt_slot_at(slots, command->slot);
    nt_state state;
    if (command->source < 0) {
        memset(&state, 0, sizeof state);
        state.phase = command->phase;
    } else {
        state = slots->states[command->source];
        if (command->source != command->slot) {
            nt_copy_body(slots, command->source, command->slot);
        }
    }
    if (command->has_rules) {
        state.rules = command->rules;
        nt_store_lists(&slot, command, vocab);
    }
    state.seed = command->has_seed ? command->seed : state.seed;
    nt_store_history(&slot, &state, command, vocab);
    nt_commit_state(slots, &slot, &state);
}

/* ---- append and rewind ---- */

typedef struct nt_history_job {
    nt_slots slots;
    nt_column slot_ids;
    nt_column tokens; /* append: `width` ids a row, `inner_stride` apart */
    nt_column counts; /* rewind */
    nt_column status;
    int32_t vocab;
    int32_t rows;
} nt_history_job;

/* Whether the team rebuilds the notes sooner than its leader changes them token by token. */
NT_INLINE bool nt_worth_rebuilding(const nt_slot *slot, int64_t tokens) {
    return tokens * NT_TEAM_SIZE > (int64_t)slot->notes.capacity / 2;
}

NT_INLINE uint32_t nt_append(const nt_history_job *job, const nt_slot *slot, nt_state *state,
                             nt_at at) {
    const nt_ids ids = {nt_entry(&job->tokens, at), job->tokens.inner_stride, job->tokens.dtype,
                        job->tokens.width};
    const int32_t count = nt_count_ids(ids, job->vocab);
    if (count < 0) {
        return NEXTOK_STATUS_BAD_INPUT;
    }
    if (nt_worth_rebuilding(slot, ids.length)) {
        nt_set_position(slot, state, state->position + count);
        nt_store_ids(slot, ids, state->position - count, state->oldest);
        nt_commit_state(&job->slots, slot, state);
        return 0;
    }
    for (int32_t i = 0; nt_team_leader() && i < ids.length; i++) {
        const int64_t id = nt_id_at(ids, i);
        if (id >= 0) {
            nt_push(slot, state, (int32_t)id);
        }
    }
    return 0;
}

NT_INLINE uint32_t nt_rewind(const nt_history_job *job, const nt_slot *slot, nt_state *state,
                             nt_at at) {
    const int64_t asked = nt_integer(&job->counts, at);
    if (asked < 0) {
        return NEXTOK_STATUS_BAD_INPUT;
    }
    const int64_t count = NT_MIN(asked, state->position);
    if (count > state->position - state->oldest || nt_worth_rebuilding(slot, count)) {
        nt_set_position(slot, state, state->position - count);
        nt_commit_state(&job->slots, slot, state);
        return 0;
    }
    for (int64_t i = 0; nt_team_leader() && i < count; i++) {
        nt_pop(slot, state);
    }
    return 0;
}

/* The status that a row gets from the slot that it names, before any look at the slot. */
NT_INLINE uint32_t nt_slot_id_status(const nt_slots *slots, int64_t id, bool repeated) {
    return id < -1 || id >= slots->count || (id >= 0 && repeated) ? NEXTOK_STATUS_BAD_SLOT : 0;
}

NT_INLINE uint32_t nt_phase_status(nt_phase phase) {
    if (phase == NT_RUNNING) {
        return 0;
    }
    return phase == NT_STOPPED ? NEXTOK_STATUS_BAD_SLOT : NEXTOK_STATUS_BAD_INPUT;
}

NT_INLINE void nt_run_history_row(const nt_history_job *job, int32_t row, bool repeated) {
    const nt_at at = nt_row_at(row, 0);
    const int64_t id = nt_integer(&job->slot_ids, at);
    uint32_t status = nt_slot_id_status(&job->slots, id, repeated);
    if (status == 0 && id >= 0) {
        const nt_slot slot = nt_slot_at(&job->slots, id);
        nt_state state = *slot.state;
        nt_team_sync();
        status = nt_phase_status(state.phase);
        if (status == 0) {
            status = nt_given(&job->tokens) ? nt_append(job, &slot, &state, at)
                                            : nt_rewind(job, &slot, &state, at);
        }
    }
    if (nt_team_leader()) {
        nt_put_integer(&job->status, at, 0, (int32_t)status);
    }
}

#endif
