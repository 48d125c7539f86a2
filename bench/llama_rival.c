/* llama.cpp's sampler chain, set up for one of the benchmark's cases. */
#include "workload.h"

#include <llama.h>
#include <math.h>
#include <stdlib.h>

typedef struct llama_rival {
    struct llama_sampler *chain;
    llama_token_data *candidates;
    int vocab;
} llama_rival;

static void add_penalties(struct llama_sampler *chain, const int32_t *tokens, int count,
                          float repetition, float frequency, float presence) {
    enum { NEW_TOKENS = 256 };
    struct llama_sampler *sampler =
        llama_sampler_init_penalties(count + NEW_TOKENS, repetition, frequency, presence);
    for (int i = 0; i < count; i++) {
        llama_sampler_accept(sampler, tokens[i]);
    }
    llama_sampler_chain_add(chain, sampler);
}

static void add_edits(struct llama_sampler *chain, const bench_case *c, int slot, bool wide_top_k) {
    const bench_settings *s = &c->settings;
    llama_logit_bias bias[BIASES];
    for (int i = 0; i < s->biases; i++) {
        bias[i] =
            (llama_logit_bias){workload_bias(c, slot)[i].token, workload_bias(c, slot)[i].value};
    }
    if (s->biases) {
        llama_sampler_chain_add(chain, llama_sampler_init_logit_bias(c->vocab, s->biases, bias));
    }
    bench_history h = workload_history(c, slot);
    /* Penalties that only lower values cannot lift a token into the top k from further down. */
    if (wide_top_k) {
        llama_sampler_chain_add(chain, llama_sampler_init_top_k(s->top_k + h.prompt + h.output));
    }
    float repetition = s->repetition > 0 ? s->repetition : 1;
    if (h.prompt) { /* only repetition sees the prompt */
        add_penalties(chain, h.tokens, h.prompt + h.output, repetition, 0, 0);
    }
    add_penalties(chain, h.tokens + h.prompt, h.output, h.prompt ? 1 : repetition, s->frequency,
                  s->presence);
}

llama_rival *llama_rival_create(const bench_case *c, int slot, bool wide_top_k) {
    const bench_settings *s = &c->settings;
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    if (s->presence > 0) {
        add_edits(chain, c, slot, wide_top_k);
    }
    if (s->top_k) {
        llama_sampler_chain_add(chain, llama_sampler_init_top_k(s->top_k));
    }
    if (s->temperature > 0 && s->temperature != 1) {
        llama_sampler_chain_add(chain, llama_sampler_init_temp(s->temperature));
    }
    if (s->top_p > 0) {
        llama_sampler_chain_add(chain, llama_sampler_init_top_p(s->top_p, 1));
    }
    if (s->min_p > 0) {
        llama_sampler_chain_add(chain, llama_sampler_init_min_p(s->min_p, 1));
    }
    llama_sampler_chain_add(chain, s->temperature > 0 ? llama_sampler_init_dist(slot)
                                                      : llama_sampler_init_greedy());
    llama_rival *rival = bench_alloc(sizeof *rival);
    *rival = (llama_rival){chain, bench_alloc(c->vocab * sizeof(llama_token_data)), c->vocab};
    return rival;
}

/* Filling the candidates is part of the step, as it is in llama_sampler_sample. */
int llama_rival_step(llama_rival *rival, const float *logits, const uint32_t *mask) {
    static const float BAN[] = {-INFINITY, 0};
    llama_token_data *data = rival->candidates;
    int vocab = rival->vocab;
    if (mask) {
        for (int t = 0; t < vocab; t++) {
            data[t] = (llama_token_data){t, logits[t] + BAN[mask_allows(mask, t)], 0};
        }
    } else {
        for (int t = 0; t < vocab; t++) {
            data[t] = (llama_token_data){t, logits[t], 0};
        }
    }
    llama_token_data_array candidates = {data, vocab, -1, false};
    llama_sampler_apply(rival->chain, &candidates);
    llama_token token = candidates.data[candidates.selected].id;
    llama_sampler_accept(rival->chain, token);
    return token;
}

void llama_rival_destroy(llama_rival *rival) {
    llama_sampler_free(rival->chain);
    free(rival->candidates);
    free(rival);
}
