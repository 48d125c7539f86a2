/* What a request's parameters come to once they are checked: the rules that its slot holds. */
#ifndef NT_SPEC_RULES_H
#define NT_SPEC_RULES_H

#include "base/math.h"
#include "spec/conventions.h"

#define NT_GREEDY_BELOW 1e-5F

/* Listing more tokens than this costs more than counting those before a winner. */
#define NT_LARGEST_LISTED_K 128

/* The top-k of a common request is at most this. */
#define NT_LARGEST_COMMON_K 64

/* How a row is cut and drawn from. */
typedef struct nt_sampling {
    double inverse_temperature;
    float temperature;     /* of the draw; 1 if greedy */
    float cut_temperature; /* what applies at the next cut: 1 before the temperature */
    float top_p;
    float min_p;
    int32_t top_k;
    nt_plan cuts; /* those that are on */
    bool greedy;
    bool has_extras;
    bool is_hard; /* its cuts may take several passes over the whole row */
} nt_sampling;

/* How a row is edited. */
typedef struct nt_editing {
    float repetition;
    float frequency;
    float presence;
    float most_raised;      /* no edit raises a value by more; +inf if penalties can raise it */
    nt_plan edits;          /* before the first cut; never empty if any edit is on */
    nt_plan penalties;      /* those that are on, for an order that has them later */
    int32_t penalty_window; /* INT32_MAX: everything */
    bool repetition_sees_prompt;
    bool counts_see_prompt;
    bool counts_output; /* some penalty is on */
    bool counts_prompt; /* some penalty that is on sees the prompt */
} nt_editing;

/* What an edit step of an order does. */
NT_INLINE nt_plan nt_edits_of(const nt_editing *editing, uint32_t step) {
    return step == NT_DRY ? (nt_plan)NT_SEQUENCE_EDIT : editing->penalties;
}

/* The sequences that open and close a thought, in the order in which a slot holds them. */
enum { NT_THOUGHT_START, NT_THOUGHT_END, NT_THOUGHT_NATURAL_END, NT_THOUGHT_MARKERS };

/* DRY, no_repeat_ngram_size, bad_words and the thinking budget. */
typedef struct nt_sequence_rules {
    float dry_multiplier;
    float dry_base;
    int32_t dry_allowed_length;
    int32_t dry_window; /* 0 if DRY is off */
    int32_t ngram_size;
    int32_t breakers_length;
    int32_t bad_words_length;
    int32_t automaton_length; /* of the breakers' automaton, in the same units as those lists */
    int32_t longest_breaker;
    int32_t longest_bad_word;
    int32_t thinking_budget;
    int16_t marker_lengths[NT_THOUGHT_MARKERS]; /* all 0 without a budget */
    bool bad_words_see_prompt;
    bool on; /* any but the budget */
} nt_sequence_rules;

/* A slot's lists are the breakers, the bad words, the breakers' automaton and then the markers. */
NT_INLINE int32_t nt_markers_at(const nt_sequence_rules *sequence) {
    return sequence->breakers_length + sequence->bad_words_length + sequence->automaton_length;
}

NT_INLINE int32_t nt_lists_length(const nt_sequence_rules *sequence) {
    return nt_markers_at(sequence) + sequence->marker_lengths[NT_THOUGHT_START] +
           sequence->marker_lengths[NT_THOUGHT_END] +
           sequence->marker_lengths[NT_THOUGHT_NATURAL_END];
}

/* A sampler that steers by the tokens drawn so far. */
typedef enum nt_steering {
    NT_NO_STEERING,
    NT_STEERS_BY_MIROSTAT,
    NT_STEERS_BY_ADAPTIVE_P
} nt_steering;

/* Room for the longest order, mirostat and the 0 that ends them. */
#define NT_STEPS_ROOM (NEXTOK_MAX_ORDER + 2)

/* The samplers beyond top-k, top-p and min-p, and uncommon orders. A request that has any has all
 * of its cuts in these steps, and none in its nt_sampling, so that the fast paths for the common
 * cuts need not know of them. */
typedef struct nt_extras {
    uint8_t steps[NT_STEPS_ROOM];
#define NT_FLOAT_FIELD(field, ...) float field;
    NT_SAMPLER_PARAMS(NT_FLOAT_FIELD)
    float temperature; /* as it was given */
    int32_t min_keep;
    nt_steering steering;
} nt_extras;

/* What a request's parameters come to. */
typedef struct nt_rules {
    nt_sampling sampling;
    nt_editing editing;
    int64_t min_tokens;
    int32_t bias_count;
    int32_t stop_count;
    bool restricted;         /* to the slot's allowed tokens */
    bool has_sequence_state; /* it has sequence edits or a thinking budget, or steers */
    bool is_common;          /* CUDA's short kernel serves it */
    bool unbounded;          /* it sets a parameter that a head's bounds are not proved for */
    nt_extras extras;
    nt_sequence_rules sequence;
    uint32_t fingerprint; /* on a shard */
} nt_rules;

NT_INLINE void nt_set_temperature(nt_sampling *sampling, float temperature) {
    sampling->temperature = temperature;
    sampling->inverse_temperature = 1.0 / (double)temperature;
}

/* A bit for each of the common cuts that is on. */
NT_INLINE uint32_t nt_common_cuts(const nt_sampling *sampling) {
    return (uint32_t)(sampling->top_k > 0) << NT_TOP_K |
           (uint32_t)(sampling->top_p < 1.0F) << NT_TOP_P |
           (uint32_t)(sampling->min_p > 0.0F) << NT_MIN_P;
}

/* From the parameters that a call without slots has too, which are valid. */
NT_INLINE nt_sampling nt_plan_sampling(const nextok_params *params, int32_t vocab) {
    const nt_convention convention = nt_convention_of(params->convention);
    nt_sampling sampling;
    sampling.greedy = params->temperature < NT_GREEDY_BELOW;
    sampling.has_extras = false;
    sampling.is_hard = false;
    nt_set_temperature(&sampling, sampling.greedy ? 1.0F : params->temperature);
    sampling.cut_temperature = convention.temperature_last ? 1.0F : sampling.temperature;
    sampling.top_k = params->top_k > 0 && params->top_k < vocab ? (int32_t)params->top_k : 0;
    sampling.top_p = params->top_p;
    sampling.min_p = params->min_p;
    sampling.cuts = nt_plan_only(convention.cuts, nt_common_cuts(&sampling));
    return sampling;
}

/* The rest runs on the host. The parameters are valid. */
nt_rules nt_plan_rules(const nextok_params *given, int32_t vocab);

/* The running value that the parameters give their steering sampler, or NaN. */
float nt_given_feedback(const nextok_params *params);

/* That, or else the one that it starts from. */
float nt_first_feedback(const nextok_params *params);

#endif
