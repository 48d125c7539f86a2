#include "api/params.h"

#include <stdio.h>
#include <stdlib.h>

/* Positions are sums of such counts, and must not overflow. */
#define MAX_DROPPED ((int64_t)1 << 60)

static nextok_error check_real(const char *name, float value, bool valid, const char *allowed) {
    if (valid) {
        return NEXTOK_OK;
    }
    char brief[32];
    (void)snprintf(brief, sizeof brief, "%g", (double)value);
    const int digits = strtof(brief, NULL) == value ? 6 : FLT_DECIMAL_DIG;
    return NT_REFUSE("%s is %.*g, but must be %s", name, digits, (double)value, allowed);
}

nextok_error nt_check_convention(int64_t convention) {
    if (!nt_valid_convention(convention)) {
        return NT_REFUSE("convention is %" PRId64 ", but must be a nextok_convention", convention);
    }
    return NEXTOK_OK;
}

nextok_error nt_check_sampling(const nextok_params *params) {
    NT_TRY(check_real("temperature", params->temperature, nt_valid_temperature(params->temperature),
                      "finite and at least 0"));
    NT_TRY(check_real("top_p", params->top_p, nt_valid_share(params->top_p), "in [0, 1]"));
    NT_TRY(check_real("min_p", params->min_p, nt_valid_share(params->min_p), "in [0, 1]"));
    if (!nt_valid_top_k(params->top_k)) {
        return NT_REFUSE("top_k is %" PRId64 ", but must be positive, or 0 or -1 for off",
                         params->top_k);
    }
    return nt_check_convention(params->convention);
}

static nextok_error check_penalties(const nextok_params *params) {
    const float repetition = params->repetition_penalty;
    NT_TRY(check_real("repetition_penalty", repetition, repetition > 0.0F && isfinite(repetition),
                      "finite and above 0"));
    NT_TRY(check_real("frequency_penalty", params->frequency_penalty,
                      isfinite(params->frequency_penalty), "finite"));
    NT_TRY(check_real("presence_penalty", params->presence_penalty,
                      isfinite(params->presence_penalty), "finite"));
    if (params->penalty_window < -1) {
        return NT_REFUSE("penalty_window is %" PRId64 ", but must be at least 0, or -1 for all",
                         params->penalty_window);
    }
    return NEXTOK_OK;
}

static nextok_error check_list(const char *name, const void *list, size_t count, size_t most,
                               const char *limit) {
    if (count > most) {
        return NT_REFUSE("%s has %zu entries, but %s is %zu", name, count, limit, most);
    }
    return count > 0 ? nt_check_pointer(name, list) : NEXTOK_OK;
}

static nextok_error check_token(const char *name, int32_t token, int32_t vocab) {
    if (token < 0 || token >= vocab) {
        return NT_REFUSE("%s holds token %d, but ids must be in [0, %d]", name, token, vocab - 1);
    }
    return NEXTOK_OK;
}

static nextok_error check_lists(const nextok_sampler *sampler, const nextok_params *params) {
    NT_TRY(check_list("logit_bias", params->logit_bias, params->logit_bias_count,
                      (size_t)sampler->max_logit_bias, "the sampler's max_logit_bias"));
    NT_TRY(check_list("stop_tokens", params->stop_tokens, params->stop_token_count,
                      (size_t)sampler->max_stop_tokens, "the sampler's max_stop_tokens"));
    NT_TRY(check_list("allowed_tokens", params->allowed_tokens, params->allowed_token_count,
                      INT32_MAX, "the limit"));
    if (params->allowed_tokens && params->allowed_token_count == 0) {
        return NT_REFUSE(
            "allowed_tokens is empty, but must allow a token, or be left out to allow all");
    }
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        const nextok_bias bias = params->logit_bias[i];
        NT_TRY(check_token("logit_bias", bias.token, sampler->vocab));
        if (!(bias.value < INFINITY)) {
            return NT_REFUSE("logit_bias of token %d is %g, but must be finite or -inf", bias.token,
                             (double)bias.value);
        }
    }
    for (size_t i = 0; i < params->stop_token_count; i++) {
        NT_TRY(check_token("stop_tokens", params->stop_tokens[i], sampler->vocab));
    }
    for (size_t i = 0; i < params->allowed_token_count; i++) {
        NT_TRY(check_token("allowed_tokens", params->allowed_tokens[i], sampler->vocab));
    }
    return NEXTOK_OK;
}

nextok_error nt_check_params(const nextok_sampler *sampler, const nextok_params *params) {
    NT_TRY(nt_check_sampling(params));
    NT_TRY(check_penalties(params));
    if (params->min_tokens < 0) {
        return NT_REFUSE("min_tokens is %" PRId64 ", but must be at least 0", params->min_tokens);
    }
    NT_TRY(nt_check_range("dropped_prompt", params->dropped_prompt, 0, MAX_DROPPED));
    NT_TRY(nt_check_range("dropped_output", params->dropped_output, 0, MAX_DROPPED));
    return check_lists(sampler, params);
}

nextok_error nt_check_distinct_biases(const nextok_params *params, uint32_t *seen) {
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        const int32_t token = params->logit_bias[i].token;
        if (seen[token / NT_BLOCK] & nt_token_bit(token)) {
            return NT_REFUSE("logit_bias lists token %d twice, but may list it once", token);
        }
        seen[token / NT_BLOCK] |= nt_token_bit(token);
    }
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        seen[params->logit_bias[i].token / NT_BLOCK] = 0;
    }
    return NEXTOK_OK;
}

nt_rules nt_plan_rules(const nextok_params *params, int32_t vocab) {
    return (nt_rules){
        .sampling = nt_plan_sampling(params, vocab),
        .editing = nt_plan_editing(params),
        .min_tokens = params->min_tokens,
        .bias_count = (int32_t)params->logit_bias_count,
        .stop_count = (int32_t)params->stop_token_count,
        .restricted = params->allowed_tokens != NULL,
    };
}
