#include "spec/rules.h"

#include "spec/bounded.h"
#include "spec/order.h"

/* Stands for all of a history. */
static int32_t window_of(int64_t window) {
    return window < 0 || window > INT32_MAX ? INT32_MAX : (int32_t)window;
}

static uint32_t bit_if(bool on, uint32_t step) {
    return (uint32_t)on << step;
}

static nt_plan followed_by(nt_plan first, nt_plan second) {
    return first | second << NT_ROUND_UP(nt_bit_width(first), 4);
}

/* All but the edits before the first cut. */
static nt_editing plan_editing(const nextok_params *params) {
    const nt_convention convention = nt_convention_of(params->convention);
    const bool sees_any = params->penalty_window != 0;
    const bool repetition = sees_any && params->repetition_penalty != 1.0F;
    const bool frequency = sees_any && params->frequency_penalty != 0.0F;
    const bool presence = sees_any && params->presence_penalty != 0.0F;
    const uint32_t on = bit_if(repetition, NT_REPETITION) | bit_if(frequency, NT_FREQUENCY) |
                        bit_if(presence, NT_PRESENCE);
    nt_editing editing = {
        .repetition = params->repetition_penalty,
        .frequency = params->frequency_penalty,
        .presence = params->presence_penalty,
        .penalties = nt_plan_only(convention.edits, on),
        .penalty_window = window_of(params->penalty_window),
        .repetition_sees_prompt = convention.repetition_sees_prompt,
        .counts_see_prompt = convention.counts_see_prompt,
        .counts_output = repetition || frequency || presence,
        .counts_prompt = (repetition && convention.repetition_sees_prompt) ||
                         ((frequency || presence) && convention.counts_see_prompt),
    };
    const bool raises =
        editing.repetition < 1.0F || editing.frequency < 0.0F || editing.presence < 0.0F;
    editing.most_raised = editing.counts_output && raises ? INFINITY : 0.0F;
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        editing.most_raised = NT_MAX(editing.most_raised, params->logit_bias[i].value);
    }
    return editing;
}

static int32_t longest_sequence(const int32_t *list, size_t length) {
    int32_t longest = 0;
    int32_t run = 0;
    for (size_t i = 0; i < length; i++) {
        run = list[i] < 0 ? 0 : run + 1;
        longest = NT_MAX(longest, run);
    }
    return longest;
}

/* All but the automaton's length, which building it gives. */
static nt_sequence_rules plan_sequence_rules(const nextok_params *params) {
    const int32_t dry_window = params->dry_multiplier > 0.0F ? window_of(params->dry_window) : 0;
    const int32_t ngram_size = window_of(params->no_repeat_ngram_size);
    const size_t breakers = dry_window ? params->dry_breakers_length : 0;
    const bool has_budget = params->thinking_budget >= 0;
    return (nt_sequence_rules){
        .dry_multiplier = params->dry_multiplier,
        .dry_base = params->dry_base,
        .dry_allowed_length = window_of(params->dry_allowed_length),
        .dry_window = dry_window,
        .ngram_size = ngram_size,
        .breakers_length = (int32_t)breakers,
        .bad_words_length = (int32_t)params->bad_words_length,
        .longest_breaker = longest_sequence(params->dry_breakers, breakers),
        .longest_bad_word = longest_sequence(params->bad_words, params->bad_words_length),
        .thinking_budget = window_of(params->thinking_budget),
        .marker_lengths = {(int16_t)(has_budget ? params->thinking_start_length : 0),
                           (int16_t)(has_budget ? params->thinking_end_length : 0),
                           (int16_t)(has_budget ? params->thinking_natural_end_length : 0)},
        .bad_words_see_prompt = nt_convention_of(params->convention).bad_words_see_prompt,
        .on = dry_window || ngram_size || params->bad_words_length,
    };
}

static nt_steering steering_of(const nextok_params *params) {
    if (params->mirostat_tau > 0.0F) {
        return NT_STEERS_BY_MIROSTAT;
    }
    return params->adaptive_target >= 0.0F ? NT_STEERS_BY_ADAPTIVE_P : NT_NO_STEERING;
}

/* ---- Steps ---- */

static void remove_step(uint8_t *step) {
    memmove(step, step + 1, strlen((const char *)step));
}

/* Moves the edits that lead the steps to the row's own, which every path makes. */
static void take_leading_edits(const nextok_params *params, nt_rules *rules) {
    nt_editing *editing = &rules->editing;
    uint8_t *steps = rules->extras.steps;
    for (; nt_is_edit_step(*steps) &&
           !nt_plan_has(editing->edits, NT_PLAN_STEP(nt_edits_of(editing, *steps)));
         remove_step(steps)) {
        editing->edits = followed_by(editing->edits, nt_edits_of(editing, *steps));
    }
    /* Bans, later edits and adaptive-p's values all come by way of the token table, which a row
     * reads only if it has an edit here. */
    const bool reads_table = rules->sequence.on || editing->penalties ||
                             rules->extras.steering == NT_STEERS_BY_ADAPTIVE_P;
    if (params->logit_bias_count == 0 && (editing->edits || !reads_table)) {
        return;
    }
    const bool bias_leads =
        nt_has_order(params) || NT_PLAN_STEP(nt_convention_of(params->convention).edits) == NT_BIAS;
    const int32_t before = bias_leads ? 0 : NT_ROUND_UP(nt_bit_width(editing->penalties), 4);
    editing->edits = followed_by(bias_leads ? 0 : editing->penalties,
                                 followed_by(NT_BIAS, editing->edits >> before));
}

/* A fixed temperature that comes once, before or after all the rest, needs no step. */
static void take_temperature(const nextok_params *params, nt_rules *rules) {
    uint8_t *steps = rules->extras.steps;
    uint8_t *first = (uint8_t *)strchr((char *)steps, NT_TEMPERATURE);
    rules->sampling.cut_temperature = 1.0F;
    if (!first || params->dynatemp_range > 0.0F || strchr((char *)first + 1, NT_TEMPERATURE)) {
        return;
    }
    if (first == steps) {
        rules->sampling.cut_temperature = rules->sampling.temperature;
        remove_step(first);
    } else if (first[1] == NT_NO_STEP || first[1] == NT_MIROSTAT) {
        remove_step(first);
    }
}

/* Gives the steps to the fast paths if they are common cuts, none of them twice. */
static void take_common_cuts(const nextok_params *params, nt_rules *rules) {
    nt_sampling *sampling = &rules->sampling;
    uint32_t untaken = nt_common_cuts(sampling);
    nt_plan cuts = 0;
    const uint8_t *step = rules->extras.steps;
    for (; untaken >> *step & 1U; step++) {
        untaken -= 1U << *step;
        cuts = followed_by(cuts, *step);
    }
    sampling->has_extras =
        *step || rules->extras.steering ||
        (rules->extras.min_keep > 1 && (params->top_p < 1.0F || params->min_p > 0.0F));
    sampling->cuts = sampling->has_extras ? 0 : cuts;
}

/* After a short top-k or a min-p, few tokens are left to look at. Top-p alone seldom needs a pass.
 */
static bool is_hard(const nt_rules *rules) {
    const uint32_t first = rules->extras.steps[0];
    if (first == NT_TOP_K) {
        return !rules->sampling.greedy && rules->sampling.top_k > NT_LARGEST_LISTED_K;
    }
    return rules->sampling.has_extras && first != NT_MIN_P && !nt_tokens_seen_by(first);
}

static bool is_common(const nt_rules *rules) {
    const nt_sampling *sampling = &rules->sampling;
    const bool lists = sampling->top_k <= NT_LARGEST_COMMON_K &&
                       sampling->cuts != NT_PLAN(NT_MIN_P, NT_TOP_P, NT_TOP_K, 0);
    return !sampling->has_extras && !rules->has_sequence_state && !rules->restricted &&
           rules->editing.most_raised < INFINITY && (sampling->greedy || lists);
}

nt_rules nt_plan_rules(const nextok_params *given, int32_t vocab) {
    nextok_params params = *given;
    if (params.top_k > 0 && params.convention != NEXTOK_CONVENTION_LLAMA_CPP) {
        params.top_k = NT_MAX(params.top_k, params.min_keep);
    }
#define COPY_FIELD(field, ...) .field = (float)params.field,
    nt_rules rules = {
        .sampling = nt_plan_sampling(&params, vocab),
        .editing = plan_editing(&params),
        .min_tokens = params.min_tokens,
        .bias_count = (int32_t)params.logit_bias_count,
        .stop_count = (int32_t)params.stop_token_count,
        .restricted = params.allowed_tokens != NULL,
        .unbounded = !nt_sets_only_bounded_params(given),
        .extras = {NT_SAMPLER_PARAMS(COPY_FIELD).temperature = params.temperature,
                   .min_keep = (int32_t)NT_MIN(NT_MAX(params.min_keep, 1), vocab),
                   .steering = steering_of(&params)},
        .sequence = plan_sequence_rules(&params),
    };
    rules.sampling.greedy &= params.dynatemp_range == 0.0F;
    rules.has_sequence_state =
        rules.sequence.on || rules.extras.steering || params.thinking_budget >= 0;
    nt_list_steps(&params, vocab, rules.extras.steps);
    take_leading_edits(&params, &rules);
    take_temperature(&params, &rules);
    take_common_cuts(&params, &rules);
    rules.sampling.is_hard = is_hard(&rules);
    rules.is_common = is_common(&rules);
    return rules;
}

float nt_given_feedback(const nextok_params *params) {
    if (!steering_of(params)) {
        return NAN;
    }
    return steering_of(params) == NT_STEERS_BY_MIROSTAT ? params->mirostat_mu
                                                        : params->adaptive_average;
}

float nt_first_feedback(const nextok_params *params) {
    const float start = steering_of(params) == NT_STEERS_BY_MIROSTAT
                            ? nt_clamp_finite(2.0F * params->mirostat_tau)
                            : params->adaptive_target;
    return isnan(nt_given_feedback(params)) ? start : nt_given_feedback(params);
}
