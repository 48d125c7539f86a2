/* A request's parameters: what is allowed, and what a convention makes of them. */
#ifndef NT_CORE_PARAMS_H
#define NT_CORE_PARAMS_H

#include "core/math.h"

#define NT_GREEDY_BELOW 1e-5F

/* A plan lists steps in order, four bits each from the lowest, and ends at a 0. */
typedef uint32_t nt_plan;

#define NT_PLAN(a, b, c, d)                                                                        \
    ((nt_plan)(a) | (nt_plan)(b) << 4 | (nt_plan)(c) << 8 | (nt_plan)(d) << 12)
#define NT_PLAN_STEP(plan) ((plan)&15U)
#define NT_PLAN_REST(plan) ((plan) >> 4)

typedef enum nt_edit { NT_BIAS = 1, NT_REPETITION, NT_FREQUENCY, NT_PRESENCE } nt_edit;
typedef enum nt_cut { NT_TOP_K = 1, NT_TOP_P, NT_MIN_P } nt_cut;

typedef struct nt_convention {
    nt_plan edits;
    nt_plan cuts;
    bool repetition_sees_prompt;
    bool counts_see_prompt;
    bool temperature_last;
} nt_convention;

NT_INLINE nt_convention nt_convention_of(int32_t name) {
    nt_convention convention = {NT_PLAN(NT_BIAS, NT_REPETITION, NT_FREQUENCY, NT_PRESENCE),
                                NT_PLAN(NT_TOP_K, NT_TOP_P, NT_MIN_P, 0), true, false, false};
    switch (name) {
    case NEXTOK_CONVENTION_VLLM:
        convention.cuts = NT_PLAN(NT_MIN_P, NT_TOP_K, NT_TOP_P, 0);
        break;
    case NEXTOK_CONVENTION_SGLANG:
        convention.edits = NT_PLAN(NT_FREQUENCY, NT_PRESENCE, NT_REPETITION, NT_BIAS);
        convention.cuts = NT_PLAN(NT_TOP_P, NT_TOP_K, NT_MIN_P, 0);
        convention.repetition_sees_prompt = false;
        break;
    case NEXTOK_CONVENTION_TOKENSPEED:
        convention.edits = NT_PLAN(NT_REPETITION, NT_FREQUENCY, NT_PRESENCE, NT_BIAS);
        convention.repetition_sees_prompt = false;
        break;
    case NEXTOK_CONVENTION_LLAMA_CPP:
        convention.counts_see_prompt = true;
        convention.temperature_last = true;
        break;
    case NEXTOK_CONVENTION_TENSTORRENT:
        convention.edits = NT_PLAN(NT_BIAS, NT_PRESENCE, NT_FREQUENCY, NT_REPETITION);
        break;
    default: /* transformers, which the others are stated against */
        break;
    }
    return convention;
}

/* The rules for the parameters that may also come a value a row, and so be checked on the device.
 */
NT_INLINE bool nt_valid_temperature(float temperature) {
    return temperature >= 0.0F && temperature <= FLT_MAX;
}

NT_INLINE bool nt_valid_share(float share) {
    return share >= 0.0F && share <= 1.0F;
}

NT_INLINE bool nt_valid_top_k(int64_t top_k) {
    return top_k >= -1;
}

NT_INLINE bool nt_valid_convention(int64_t name) {
    return name >= NEXTOK_CONVENTION_VLLM && name <= NEXTOK_CONVENTION_TENSTORRENT;
}

/* How a row is cut and drawn from. */
typedef struct nt_sampling {
    double inverse_temperature;
    float temperature;     /* of the draw; 1 if greedy */
    float cut_temperature; /* 1 where the cuts come before the temperature */
    float top_p;
    float min_p;
    int32_t top_k;
    nt_plan cuts; /* those that are on */
    bool greedy;
} nt_sampling;

/* How a row is edited. */
typedef struct nt_editing {
    float repetition;
    float frequency;
    float presence;
    float most_raised;      /* no edit raises a value by more; +inf if penalties can raise it */
    nt_plan edits;          /* those that are on */
    int32_t penalty_window; /* INT32_MAX: everything */
    bool repetition_sees_prompt;
    bool counts_see_prompt;
    bool counts_output; /* some penalty is on */
    bool counts_prompt; /* some penalty that is on sees the prompt */
} nt_editing;

NT_INLINE bool nt_plan_has(nt_plan plan, uint32_t step) {
    const nt_plan ones = 0x11111111U;
    const nt_plan differences = plan ^ (step * ones);
    return ((differences - ones) & ~differences & (8 * ones)) != 0; /* some four bits are all 0 */
}

/* The steps of `plan` whose bit is set in `on`. */
NT_INLINE nt_plan nt_plan_only(nt_plan plan, uint32_t on) {
    nt_plan result = 0;
    for (int32_t shift = 0; plan; plan = NT_PLAN_REST(plan)) {
        if (on >> NT_PLAN_STEP(plan) & 1U) {
            result |= NT_PLAN_STEP(plan) << shift;
            shift += 4;
        }
    }
    return result;
}

/* The parameters are valid. */
NT_INLINE nt_sampling nt_plan_sampling(const nextok_params *params, int32_t vocab) {
    const nt_convention convention = nt_convention_of(params->convention);
    nt_sampling sampling;
    sampling.greedy = params->temperature < NT_GREEDY_BELOW;
    sampling.temperature = sampling.greedy ? 1.0F : params->temperature;
    sampling.inverse_temperature = 1.0 / (double)sampling.temperature;
    sampling.cut_temperature = convention.temperature_last ? 1.0F : sampling.temperature;
    sampling.top_k = params->top_k > 0 && params->top_k < vocab ? (int32_t)params->top_k : 0;
    sampling.top_p = params->top_p;
    sampling.min_p = params->min_p;
    sampling.cuts = nt_plan_only(convention.cuts, (uint32_t)(sampling.top_k > 0) << NT_TOP_K |
                                                      (uint32_t)(params->top_p < 1.0F) << NT_TOP_P |
                                                      (uint32_t)(params->min_p > 0.0F) << NT_MIN_P);
    return sampling;
}

/* The parameters are valid. */
NT_INLINE nt_editing nt_plan_editing(const nextok_params *params) {
    const nt_convention convention = nt_convention_of(params->convention);
    const int64_t window = params->penalty_window;
    const bool repetition = window != 0 && params->repetition_penalty != 1.0F;
    const bool frequency = window != 0 && params->frequency_penalty != 0.0F;
    const bool presence = window != 0 && params->presence_penalty != 0.0F;
    nt_editing editing;
    editing.repetition = params->repetition_penalty;
    editing.frequency = params->frequency_penalty;
    editing.presence = params->presence_penalty;
    editing.edits =
        nt_plan_only(convention.edits, (uint32_t)(params->logit_bias_count > 0) << NT_BIAS |
                                           (uint32_t)repetition << NT_REPETITION |
                                           (uint32_t)frequency << NT_FREQUENCY |
                                           (uint32_t)presence << NT_PRESENCE);
    editing.penalty_window = window < 0 || window > INT32_MAX ? INT32_MAX : (int32_t)window;
    editing.repetition_sees_prompt = convention.repetition_sees_prompt;
    editing.counts_see_prompt = convention.counts_see_prompt;
    editing.counts_output = repetition || frequency || presence;
    editing.counts_prompt = (repetition && convention.repetition_sees_prompt) ||
                            ((frequency || presence) && convention.counts_see_prompt);
    const bool raises =
        editing.repetition < 1.0F || editing.frequency < 0.0F || editing.presence < 0.0F;
    editing.most_raised = editing.counts_output && raises ? INFINITY : 0.0F;
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        editing.most_raised = NT_MAX(editing.most_raised, params->logit_bias[i].value);
    }
    return editing;
}

/* The lowest value that min-p keeps when the first token's is `top`. */
NT_INLINE double nt_min_p_floor(const nt_sampling *sampling, bool linear, float top) {
    return linear
               ? (double)top * (double)sampling->min_p
               : (double)top + (double)sampling->cut_temperature * (double)nt_log(sampling->min_p);
}

#endif
