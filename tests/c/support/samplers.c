/* Random parameters for the samplers of docs/samplers.md. */
#include "workload.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define ALMOST_ONE 0.99999994F
#define SEQUENCE_ROOM 16384 /* half of the default max_sequence_tokens */

/* ---- Cuts ----------------------------------------------------------------------------------- */

static float random_cutoff(rng *random) {
    static const float cutoffs[] = {1e-42F, 1e-12F, 1e-6F, 3e-4F, 3e-4F,      2e-3F,
                                    0.02F,  0.1F,   0.25F, 0.5F,  ALMOST_ONE, 1};
    return PICK(random, cutoffs);
}

static void add_typical(workload *source, nextok_params *params) {
    static const float shares[] = {0, 1e-30F, 0.05F, 0.2F, 0.5F, 0.9F, 0.9F, 0.95F, ALMOST_ONE};
    rng *random = &source->random;
    params->typical_p = one_in(random, 4) ? random_unit(random) : PICK(random, shares);
}

static void add_epsilon(workload *source, nextok_params *params) {
    params->epsilon_cutoff = random_cutoff(&source->random);
}

static void add_eta(workload *source, nextok_params *params) {
    params->eta_cutoff = random_cutoff(&source->random);
}

static void add_top_h(workload *source, nextok_params *params) {
    static const float shares[] = {1e-42F, 0.1F, 0.4F, 0.4F, 0.5F, 0.9F, ALMOST_ONE, 1};
    params->top_h = PICK(&source->random, shares);
}

static void add_top_n_sigma(workload *source, nextok_params *params) {
    static const float deviations[] = {1e-42F, 0.1F, 0.5F, 1, 1, 1.5F, 2, 2, 4, 9, 100, FLT_MAX};
    params->top_n_sigma = PICK(&source->random, deviations);
}

static void add_xtc(workload *source, nextok_params *params) {
    static const float odds[] = {1e-42F, 0.5F, 0.5F, 0.9F, 1, 1, 1};
    static const float thresholds[] = {0,    1e-42F, 1e-6F, 1e-3F, 0.01F, 0.01F,      0.05F,
                                       0.1F, 0.1F,   0.25F, 0.5F,  1,     0.50000006F};
    params->xtc_probability = PICK(&source->random, odds);
    params->xtc_threshold = PICK(&source->random, thresholds);
}

static void add_dynamic_temperature(workload *source, nextok_params *params) {
    static const float ranges[] = {1e-42F, 1e-5F, 0.3F, 0.5F, 0.5F, 1, 1, 5, 1e30F, FLT_MAX};
    static const float exponents[] = {0, 1e-42F, 0.5F, 1, 1, 1, 2, 2, 30, FLT_MAX};
    params->dynatemp_range = PICK(&source->random, ranges);
    params->dynatemp_exponent = PICK(&source->random, exponents);
}

static void add_mirostat(workload *source, nextok_params *params) {
    static const float targets[] = {1e-42F, 0.1F, 1, 2, 3, 3, 5, 5, 8, 20, 200, FLT_MAX};
    static const float rates[] = {0, 1e-42F, 0.1F, 0.1F, 0.1F, 0.5F, 1, 1, 10, FLT_MAX};
    static const float mus[] = {-FLT_MAX, -3, 0, 1, 4, 12, 60, FLT_MAX};
    rng *random = &source->random;
    params->adaptive_target = -1;
    params->adaptive_average = NAN;
    params->mirostat_tau = PICK(random, targets);
    params->mirostat_eta = PICK(random, rates);
    params->mirostat_mu = one_in(random, 3) ? PICK(random, mus) : NAN;
}

static void add_adaptive(workload *source, nextok_params *params) {
    static const float shares[] = {0, 1e-42F, 0.01F, 0.1F, 0.3F, 0.3F, 0.5F, 0.55F, 0.9F, 1};
    static const float decays[] = {0, 0.5F, 0.5F, 0.9F, 0.9F, 0.99F};
    rng *random = &source->random;
    params->mirostat_tau = 0;
    params->mirostat_mu = NAN;
    params->adaptive_target = PICK(random, shares);
    params->adaptive_decay = PICK(random, decays);
    params->adaptive_average = one_in(random, 3) ? PICK(random, shares) : NAN;
}

static void add_min_keep(workload *source, nextok_params *params) {
    const int64_t counts[] = {0, 2, 2, 3, 5, 40, 129, 300, 3000, source->vocab, INT64_MAX};
    params->min_keep = PICK(&source->random, counts);
}

static void add_cuts(workload *source, nextok_params *params) {
    static void (*const cuts[])(workload *, nextok_params *) = {
        add_typical,     add_typical,  add_epsilon, add_eta,
        add_top_h,       add_min_keep, add_xtc,     add_dynamic_temperature,
        add_top_n_sigma, add_mirostat, add_adaptive};
    static const int64_t counts[] = {1, 1, 1, 1, 2, 2, 3, 8};
    rng *random = &source->random;
    if (one_in(random, 2)) { /* the cut meets the whole row */
        params->top_k = 0;
        params->top_p = 1;
        params->min_p = 0;
    }
    if (one_in(random, 3)) { /* the other order */
        params->convention = NEXTOK_CONVENTION_LLAMA_CPP;
    }
    for (int64_t i = PICK(random, counts); i > 0; i--) {
        PICK(random, cuts)(source, params);
    }
    if (one_in(random, 6)) {
        add_min_keep(source, params);
    }
}

/* ---- Repeats and bad words ------------------------------------------------------------------ */

/* Sequences that histories often hold. In a long list all but a few are unlikely ones, or it would
 * ban every leader and break every repeat. */
static const int32_t *random_sequences(workload *source, pool *owner, size_t *length) {
    static const int64_t rooms[] = {2, 3, 4, 6, 9, 9, 20, 20, 70, 700};
    static const int64_t sizes[] = {1, 1, 2, 2, 2, 3, 3, 4, 7, 45};
    rng *random = &source->random;
    int64_t room = one_in(random, 60) ? SEQUENCE_ROOM : PICK(random, rooms);
    int32_t *list = pool_allocate(owner, (size_t)room * sizeof *list);
    int64_t used = 0;
    while (room - used >= 2) {
        int64_t size = PICK(random, sizes);
        size = size < room - used ? size : room - used - 1;
        if (random_below(random, room) < 20) {
            fill_repeats(source, nextok_vector(list + used, NEXTOK_I32, NEXTOK_CPU, size));
        } else {
            for (int64_t i = 0; i < size; i++) {
                list[used + i] = (int32_t)random_below(random, source->vocab);
            }
        }
        used += size;
        list[used++] = -1;
    }
    *length = (size_t)used;
    return list;
}

static void add_dry(workload *source, pool *owner, nextok_params *params) {
    static const float multipliers[] = {1e-42F, 0.01F, 0.8F, 0.8F, 0.8F, 3, 3, 20, FLT_MAX};
    static const float bases[] = {1, 1, 1.0000001F, 1.01F, 1.1F, 1.75F, 1.75F, 2, 1e10F, FLT_MAX};
    static const int64_t lengths[] = {0, 1, 1, 1, 2, 2, 2, 3, 8, 40, INT64_MAX};
    static const int64_t windows[] = {0, 1, 2, 3, 5, 8, 17, 64, 64, 500, INT64_MAX};
    rng *random = &source->random;
    params->dry_multiplier = PICK(random, multipliers);
    params->dry_base = PICK(random, bases);
    params->dry_allowed_length = PICK(random, lengths);
    params->dry_window = one_in(random, 2) ? -1 : PICK(random, windows);
    if (one_in(random, 2)) {
        params->dry_breakers = random_sequences(source, owner, &params->dry_breakers_length);
    }
}

static void add_repeat_edits(workload *source, pool *owner, nextok_params *params) {
    static const int64_t ngram_sizes[] = {1, 2, 2, 2, 3, 3, 4, 6, 33, 500, INT64_MAX};
    enum { DRY = 1, NGRAMS = 2, BAD_WORDS = 4 };
    static const int mixes[] = {DRY, DRY, DRY, NGRAMS, BAD_WORDS, DRY | NGRAMS | BAD_WORDS};
    rng *random = &source->random;
    int mix = PICK(random, mixes);
    if (mix & DRY) {
        add_dry(source, owner, params);
    }
    if (mix & NGRAMS) {
        params->no_repeat_ngram_size = PICK(random, ngram_sizes);
    }
    if (mix & BAD_WORDS) {
        params->bad_words = random_sequences(source, owner, &params->bad_words_length);
    }
}

void add_other_samplers(workload *source, pool *owner, nextok_params *params) {
    int64_t mix = random_below(&source->random, 5);
    if (mix < 3) {
        add_cuts(source, params);
    }
    if (mix >= 2) {
        add_repeat_edits(source, owner, params);
    }
}

void add_stateful_samplers(workload *source, pool *owner, nextok_params *params) {
    int64_t mix = random_below(&source->random, 4);
    if (mix < 2) {
        (one_in(&source->random, 2) ? add_mirostat : add_adaptive)(source, params);
    }
    if (mix >= 1) {
        add_repeat_edits(source, owner, params);
    }
}

/* ---- Reports -------------------------------------------------------------------------------- */

static void print_sequences(const char *name, const int32_t *list, size_t length) {
    printf("    %s (%zu):", name, length);
    for (size_t i = 0; i < length && i < 24; i++) {
        printf(" %d", list[i]);
    }
    printf(length > 24 ? " ...\n" : "\n");
}

void print_other_samplers(const nextok_params *params) {
    printf("    typical %.9g, epsilon %.9g, eta %.9g, top_h %.9g, top_n_sigma %.9g, "
           "min_keep %" PRId64 "\n",
           params->typical_p, params->epsilon_cutoff, params->eta_cutoff, params->top_h,
           params->top_n_sigma, params->min_keep);
    printf("    XTC probability %.9g, threshold %.9g; dynatemp range %.9g, exponent %.9g\n",
           params->xtc_probability, params->xtc_threshold, params->dynatemp_range,
           params->dynatemp_exponent);
    printf("    mirostat tau %.9g, eta %.9g, mu %.9g; adaptive target %.9g, decay %.9g, "
           "average %.9g\n",
           params->mirostat_tau, params->mirostat_eta, params->mirostat_mu, params->adaptive_target,
           params->adaptive_decay, params->adaptive_average);
    printf("    DRY multiplier %.9g, base %.9g, allowed %" PRId64 ", window %" PRId64
           "; no_repeat_ngram_size %" PRId64 "\n",
           params->dry_multiplier, params->dry_base, params->dry_allowed_length, params->dry_window,
           params->no_repeat_ngram_size);
    print_sequences("breakers", params->dry_breakers, params->dry_breakers_length);
    print_sequences("bad words", params->bad_words, params->bad_words_length);
}
