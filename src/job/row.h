/* One row of logits, with everything that gives its tokens their values. */
#ifndef NT_JOB_ROW_H
#define NT_JOB_ROW_H

#include "base/race.h"
#include "spec/steering.h"
#include "state/slot.h"

/* A kernel that decides only rows of logits whose request is_common, and no drafts, defines this as
 * 1, and is then without the code for anything else. */
#ifndef NT_ONLY_COMMON_ROWS
#define NT_ONLY_COMMON_ROWS 0
#endif

#define NT_UNCOMMONLY(condition) (!NT_ONLY_COMMON_ROWS && (condition))

/* The most drafts that a row can assume to have been appended. */
#define NT_MAX_ASSUMED 15

/* A change to a token's counts that the slot's token table does not have. */
typedef struct nt_pending {
    int32_t token;
    int16_t in_prompt;
    int16_t in_output;
} nt_pending;

/* Edits that an order puts after a cut or the temperature. */
typedef struct nt_late_edit {
    nt_window window; /* of the values before it: what the cuts had kept */
    nt_plan edits;
    float scale; /* the temperature so far */
} nt_late_edit;

/* A row's part in the verification of a block of drafts. See driver/block.h. */
typedef struct nt_block_row {
    bool on;
    bool is_last;      /* the row gives its own token, whatever its draft */
    bool has_token;    /* a result: the block can end at this row */
    float next_weight; /* a result: above 0 if the row's token is its draft */
} nt_block_row;

typedef struct nt_row {
    nt_state state; /* a copy; made up from the settings where there is no slot */
    nt_slot slot;
    const void *logits;
    const uint32_t *mask;    /* NULL: no grammar */
    const uint32_t *allowed; /* NULL: every token */
    const uint32_t *touched; /* NULL: the token table does not matter at this position */
    uint64_t noise_position;
    nt_residual residual;
    nt_block_row block;
    nt_adaptation adaptation;
    float next_feedback; /* the slot's, if it steers and the row's token is appended */
    int32_t origin;      /* on a shard, the id that the slot has for the row's token 0 */
    int32_t message;     /* on a shard, the row's place in each round */
    int32_t dtype;
    int32_t vocab;
    int32_t mask_words; /* negative if the mask ends before the origin */
    uint32_t status;    /* the flags that are known before the logits are read */
    int32_t
        top_count; /* in a job with logprobs: the leading tokens to list, or -1 for no logprobs */
    bool runs;     /* false in padding rows and refused rows */
    bool appends;
    bool linear;           /* the values are probabilities */
    int32_t pending_count; /* 0 unless the back end runs a request's rows at once */
    nt_pending pending[2 * NT_MAX_ASSUMED];
    nt_late_edit late_edits[NEXTOK_MAX_ORDER];
} nt_row;

/* A view says how much of the request applies to the logits. With none, they are raw. In every view
 * a NaN is banned. */
typedef uint32_t nt_view;

#define NT_VIEW_RAW 0U
#define NT_VIEW_BANS 1U     /* the mask, the allowed tokens and -inf biases */
#define NT_VIEW_NO_STOPS 2U /* stop tokens are banned too */
#define NT_VIEW_EDITS 4U
/* Only +inf logits are left, all equal. Without this flag it is they that are banned, so that no
 * arithmetic meets an infinity; a step that finds one starts again with it. */
#define NT_VIEW_INFINITE 8U
#define NT_VIEW_UNCUT 16U   /* late edits apply to the tokens outside their windows too */
#define NT_VIEW_ADAPTED 32U /* the values are those of the row's adaptation */
/* Is added once for each of the row's late edits that applies. */
#define NT_VIEW_LATE_EDIT 64U

NT_INLINE int32_t nt_late_edit_count(nt_view view) {
    return (int32_t)(view / NT_VIEW_LATE_EDIT);
}

/* Whether a token's value depends on earlier cuts. Every token then counts as touched. */
NT_INLINE bool nt_is_revised(nt_view view) {
    return view >= NT_VIEW_ADAPTED;
}

NT_INLINE nt_view nt_unedited_view(nt_view view) {
    return view & (NT_VIEW_BANS | NT_VIEW_NO_STOPS | NT_VIEW_INFINITE);
}

NT_INLINE nt_view nt_full_view(const nt_row *row) {
    return NT_VIEW_BANS | NT_VIEW_EDITS | (nt_bans_stops(&row->state) ? NT_VIEW_NO_STOPS : 0);
}

NT_INLINE nt_view nt_infinite_view(nt_view view) {
    return nt_unedited_view(view) | NT_VIEW_INFINITE;
}

/* The view to try after one that met the flags `found`; the same one if it will do. */
NT_INLINE nt_view nt_next_view(nt_view view, uint32_t found, bool has_token) {
    if ((found & NEXTOK_STATUS_INF) && !(view & NT_VIEW_INFINITE)) {
        return nt_infinite_view(view);
    }
    return has_token ? view : view & ~NT_VIEW_NO_STOPS;
}

NT_INLINE bool nt_is_linear(const nt_row *row) {
    return NT_UNCOMMONLY(row->linear);
}

NT_INLINE int32_t nt_block_count(const nt_row *row) {
    return NT_CEIL_DIV(row->vocab, NT_BLOCK);
}

/* Every token that is not banned. */
NT_INLINE nt_window nt_live_window(const nt_row *row) {
    const nt_window window = {nt_lowest_key(nt_is_linear(row) ? 0x1p-149F : -FLT_MAX),
                              nt_make_key(FLT_MAX, 0)};
    return window;
}

NT_INLINE bool nt_is_masked(const nt_row *row, nt_view view) {
    return (view & NT_VIEW_BANS) && (row->mask || row->allowed);
}

/* The block's tokens that the mask and the allowed list leave. Bits past the vocabulary may be set.
 */
NT_INLINE uint32_t nt_allowed_word(const nt_row *row, nt_view view, int32_t block) {
    uint32_t word = UINT32_MAX;
    if ((view & NT_VIEW_BANS) && row->mask) {
        word = block < row->mask_words ? row->mask[block] : 0;
    }
    if (NT_UNCOMMONLY((view & NT_VIEW_BANS) && row->allowed)) {
        word &= row->allowed[block];
    }
    return word;
}

NT_INLINE uint32_t nt_touched_word(const nt_row *row, nt_view view, int32_t block) {
    if (!(view & NT_VIEW_BANS) || !row->touched) {
        return 0;
    }
    uint32_t word = nt_is_revised(view) ? UINT32_MAX : row->touched[block];
    NT_NO_UNROLL
    for (int32_t i = 0; NT_UNCOMMONLY(i < row->pending_count); i++) {
        word |=
            nt_block_of(row->pending[i].token) == block ? nt_token_bit(row->pending[i].token) : 0;
    }
    return word;
}

NT_INLINE nt_tally nt_row_tally(const nt_row *row, int32_t token) {
    nt_tally tally = nt_table_tally(row->slot.table, row->origin + token);
    if (NT_UNCOMMONLY(NT_RARELY(row->state.sequence_capacity))) {
        tally.sequence_edit =
            nt_table_tally(nt_sequence_table(&row->slot, &row->state), row->origin + token).bias;
    }
    return tally;
}

NT_INLINE bool nt_tally_bans(nt_tally tally, nt_view view) {
    return NT_MIN(tally.bias, tally.sequence_edit) == -INFINITY ||
           (tally.stops && (view & NT_VIEW_NO_STOPS));
}

/* What a logit that is not banned counts as before any edit; -inf if it does not count. */
NT_INLINE float nt_plain_value(const nt_row *row, nt_view view, float logit) {
    if (view & NT_VIEW_INFINITE) {
        return logit == INFINITY ? (float)row->linear : -INFINITY;
    }
    return logit < INFINITY ? logit : -INFINITY;
}

/* The flag that a logit earns its row unless it is banned. */
NT_INLINE uint32_t nt_logit_status(float logit) {
    if (logit < INFINITY) {
        return 0;
    }
    return logit == INFINITY ? NEXTOK_STATUS_INF : NEXTOK_STATUS_NAN;
}

/* Makes the row's own edits, and then the view's late ones. */
NT_INLINE float nt_after_edits(const nt_row *row, nt_view view, int32_t token, nt_tally tally,
                               float value) {
    nt_plan edits = row->state.rules.editing.edits;
    float scale = 1.0F;
    NT_NO_UNROLL
    for (int32_t i = 0;; i++) {
        value = nt_edited(&row->state.rules.editing, edits, scale, tally, value);
        if (!NT_RARELY(i < nt_late_edit_count(view))) {
            return value;
        }
        const nt_late_edit *late = &row->late_edits[i];
        if (!(view & NT_VIEW_UNCUT) && !nt_in_window(late->window, nt_make_key(value, token))) {
            return -INFINITY;
        }
        edits = late->edits;
        scale = late->scale;
    }
}

/* The value of a touched token whose plain value is finite. */
NT_LEAF float nt_edited_value(const nt_row *row, nt_view view, int32_t token, float plain) {
    nt_tally tally = nt_row_tally(row, token);
    if (nt_tally_bans(tally, view)) {
        return -INFINITY;
    }
    NT_NO_UNROLL
    for (int32_t i = 0; NT_UNCOMMONLY(i < row->pending_count); i++) {
        const nt_pending pending = row->pending[i];
        tally.in_prompt += pending.token == token ? (uint32_t)pending.in_prompt : 0;
        tally.in_output += pending.token == token ? (uint32_t)pending.in_output : 0;
    }
    const float value =
        view & NT_VIEW_EDITS ? nt_after_edits(row, view, token, tally, plain) : plain;
    return NT_RARELY(view & NT_VIEW_ADAPTED) ? nt_adapted(&row->adaptation, token, value) : value;
}

/* A token's value from scratch; -inf if it is banned. */
NT_INLINE float nt_logit_value(const nt_row *row, nt_view view, int32_t token, float logit) {
    const uint32_t touched = nt_touched_word(row, view, nt_block_of(token));
    const bool allowed = nt_allowed_word(row, view, nt_block_of(token)) & nt_token_bit(token);
    const float plain = allowed ? nt_plain_value(row, view, logit) : -INFINITY;
    return (touched & nt_token_bit(token)) && plain > -INFINITY
               ? nt_edited_value(row, view, token, plain)
               : plain;
}

NT_INLINE float nt_token_value(const nt_row *row, nt_view view, int32_t token) {
    return nt_logit_value(row, view, token, nt_load_element(row->logits, row->dtype, token));
}

/* How far an edit can raise a value in this view. An edit that lowers a value leaves a bound on the
 * plain value valid, so it can wait until the token matters. */
NT_INLINE float nt_most_raised(const nt_row *row, nt_view view) {
    return view & NT_VIEW_EDITS ? row->state.rules.editing.most_raised : 0.0F;
}

/* Carries a bound over to a view from the one before its last revision, which raised no value. */
NT_INLINE float nt_revised_bound(const nt_row *row, nt_view view, float bound) {
    if (view & NT_VIEW_ADAPTED) {
        return nt_adapted_bound(&row->adaptation, bound);
    }
    const nt_window window = row->late_edits[nt_late_edit_count(view) - 1].window;
    return nt_make_key(bound, 0) < window.low ? -INFINITY : bound;
}

/* A token whose plain value is below this cannot be edited into the window. */
NT_INLINE float nt_lowest_to_edit(const nt_row *row, nt_view view, nt_window window) {
    const float low = nt_key_value(window.low);
    const float most = nt_is_revised(view) ? INFINITY : nt_most_raised(row, view);
    const float margin =
        (fabsf(low) + most) * 0x1p-21F; /* for the roundings here and in the edit */
    return most > 0.0F ? NT_MAX(low - most - margin, -FLT_MAX) : low;
}

/* How many places nt_raise has to be asked about: the biases, or the whole token table if penalties
 * can raise.
 */
NT_INLINE int32_t nt_raise_count(const nt_row *row, nt_view view) {
    const float most = nt_most_raised(row, view);
    if (most == INFINITY) {
        return (int32_t)row->slot.table.capacity + row->pending_count;
    }
    return most > 0.0F ? row->state.rules.bias_count : 0;
}

/* nt_raise, where the places are the biases. */
NT_INLINE int32_t nt_raise_by_bias(const nt_row *row, nt_view view, int32_t place, float *bound) {
    /* The other edits only lower, and rounding is monotonic, so they need not be looked up. */
    const nextok_bias bias = row->slot.bias[place];
    const int32_t token = bias.token - row->origin;
    if (!(bias.value > 0.0F) || (uint32_t)token >= (uint32_t)row->vocab) {
        return -1;
    }
    const float logit = nt_load_element(row->logits, row->dtype, token);
    const bool allowed = nt_allowed_word(row, view, nt_block_of(token)) & nt_token_bit(token);
    *bound = nt_clamp_finite(nt_plain_value(row, view, logit) + bias.value);
    return allowed && fabsf(logit) < INFINITY ? token : -1;
}

/* The token at such a place, or -1, and in *bound a bound on its value, which is not NaN or +inf.
 */
NT_INLINE int32_t nt_raise(const nt_row *row, nt_view view, int32_t place, float *bound) {
    if (nt_most_raised(row, view) != INFINITY) {
        return nt_raise_by_bias(row, view, place, bound);
    }
    const int32_t past_table = place - (int32_t)row->slot.table.capacity;
    const int32_t token = past_table < 0
                              ? nt_entry_token(row->slot.table.entries[place]) - row->origin
                              : row->pending[past_table].token;
    if ((uint32_t)token >= (uint32_t)row->vocab) {
        return -1;
    }
    *bound = nt_token_value(row, view, token);
    return token;
}

/* Bounds the plain values of a block that may hold a NaN or +inf, and adds its flags to *status. */
NT_LEAF float nt_inspect_block(const nt_row *row, nt_view view, int32_t block, uint32_t *status) {
    const int32_t end = NT_MIN((block + 1) * NT_BLOCK, row->vocab);
    const uint32_t allowed = nt_allowed_word(row, view, block);
    const uint32_t touched = nt_touched_word(row, view, block);
    float bound = -INFINITY;
    for (int32_t token = block * NT_BLOCK; token < end; token++) {
        const float logit = nt_load_element(row->logits, row->dtype, token);
        const uint32_t flag = nt_logit_status(logit);
        if (!(allowed & nt_token_bit(token)) || (flag && (touched & nt_token_bit(token)) &&
                                                 nt_tally_bans(nt_row_tally(row, token), view))) {
            continue;
        }
        const float plain = nt_plain_value(row, view, logit);
        bound = NT_MAX(bound, plain);
        *status |= flag;
    }
    return bound;
}

NT_INLINE nt_noise nt_row_noise(const nt_row *row, uint32_t purpose) {
    const nt_noise noise = {row->state.seed, row->noise_position, purpose, row->origin};
    return noise;
}

/* Which of a row's races is meant. */
typedef enum nt_draw {
    NT_DRAW_PLAIN,
    NT_DRAW_FRESH,   /* from the same distribution, on noise that no drafter has used */
    NT_DRAW_RESIDUAL /* from the row's residual, on that noise too */
} nt_draw;

NT_INLINE nt_race nt_row_race(const nt_row *row, nt_draw draw) {
    const nt_race race = {nt_row_noise(row, draw == NT_DRAW_PLAIN ? (uint32_t)NT_PURPOSE_DRAW
                                                                  : row->residual.purpose),
                          row->state.rules.sampling.inverse_temperature, nt_is_linear(row),
                          draw == NT_DRAW_RESIDUAL ? &row->residual : NULL};
    return race;
}

/* Rejection sampling's test: accepts a kept draft with probability min(1, p / q). */
NT_INLINE bool nt_accepts(const nt_row *row, int32_t draft, float value) {
    const double coin = nt_coin(nt_row_noise(row, NT_PURPOSE_ACCEPT));
    return coin * (double)nt_draft_probability(&row->residual, draft) <
           (double)nt_probability(row->residual.softmax, value);
}

/* A block is given up where the chance of accepting it so far is lower than this. */
#define NT_LEAST_WEIGHT 0x1p-40F

/* The chance that a block is accepted up to and with this kept draft. */
NT_INLINE float nt_weight_after(const nt_row *row, int32_t draft, float value) {
    const float mine = row->residual.weight * nt_probability(row->residual.softmax, value);
    const float weight = mine / NT_MAX(nt_draft_probability(&row->residual, draft), mine);
    return weight >= NT_LEAST_WEIGHT ? weight : 0.0F;
}

/* Whether a block can end at this row, given the winner of the residual's race. That has to be so
 * with probability S / (S + 1 - weight), where S is the residual's sum. So the winner races on
 * against one more entrant, of size 1 - weight, and S is never needed. */
NT_INLINE bool nt_ends_block(const nt_row *row, nt_key winner) {
    const nt_race race = nt_row_race(row, NT_DRAW_RESIDUAL);
    const nt_entrant entrant =
        nt_enter(&race, winner, nt_noise_of_block(race.noise, nt_key_token(winner) / NT_BLOCK));
    const float weight = row->residual.weight;
    const float rivals_noise = nt_minus_log1m(NT_MIN((float)nt_coin(race.noise), 0x1.fffffep-1F));
    return (double)(weight * nt_probability(row->residual.softmax, nt_key_value(winner))) *
               (double)rivals_noise >=
           (double)(1.0F - weight) * (double)entrant.noise;
}

#endif
