/* Generates a few words from a toy model: one request, one slot, one call a token. */
#include <nextok.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCAB = 8 };
static const char *const words[VOCAB] = {"the", "cat", "dog", "sees", "a", "bird", "fox", "and"};

/* Stands in for a language model: row t holds the logits that follow token t. */
static const float model[VOCAB][VOCAB] = {{0, 6, 6, 0, 0, 5, 5, 0}, {0, 0, 0, 8, 0, 0, 0, 6},
                                          {0, 0, 0, 8, 0, 0, 0, 6}, {7, 0, 0, 0, 7, 0, 0, 0},
                                          {0, 5, 5, 0, 0, 6, 6, 0}, {0, 0, 0, 6, 0, 0, 0, 8},
                                          {0, 0, 0, 6, 0, 0, 0, 8}, {7, 0, 0, 0, 7, 0, 0, 0}};

static void check(nextok_error error) {
    if (error != NEXTOK_OK) {
        (void)fprintf(stderr, "nextok: %s\n", nextok_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    nextok_config config = nextok_default_config();
    nextok_sampler *sampler = NULL;
    config.vocab_size = VOCAB;
    check(nextok_sampler_create(&config, &sampler));

    int32_t slot = 0;
    int32_t token = 0;
    nextok_params params = nextok_default_params();
    params.top_p = 0.9F;
    params.repetition_penalty = 1.3F;
    params.has_seed = true; /* the same words on every machine */
    params.seed = 7;
    nextok_request request = nextok_default_request();
    request.slot = slot;
    request.params = &params;
    request.prompt = nextok_vector(&token, NEXTOK_I32, NEXTOK_CPU, 1);
    check(nextok_sampler_start(sampler, &request, 1, NULL));

    nextok_batch batch = nextok_default_batch();
    nextok_results results = nextok_default_results();
    batch.slots = nextok_vector(&slot, NEXTOK_I32, NEXTOK_CPU, 1);
    results.tokens = nextok_vector(&token, NEXTOK_I32, NEXTOK_CPU, 1);
    for (int step = 0; step < 13; step++) {
        printf("%s ", words[token]);
        batch.logits = nextok_vector(model[token], NEXTOK_F32, NEXTOK_CPU, VOCAB);
        check(nextok_sampler_sample(sampler, &batch, &results));
    }
    printf("%s\n", words[token]);
    nextok_sampler_destroy(sampler);
    return 0;
}
