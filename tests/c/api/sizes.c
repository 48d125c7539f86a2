/* A program built against an earlier header passes shorter option structs. The fields that it lacks
 * take their defaults, whatever lies in memory after its struct. */
#include "api.h"

static void shorten(void *options, size_t full_size, size_t size) {
    memcpy(options, &size, sizeof size);
    memset((char *)options + size, POISON, full_size - size);
}

/* Ends a struct just before `field`. */
#define SHORTEN(options, type, field) shorten(&(options), sizeof(type), offsetof(type, field))

static void check_short_requests(fixture *setup) {
    nextok_params params = random_cuts(&setup->source);
    nextok_request requests[2] = {nextok_default_request(), nextok_default_request()};
    requests[0].params = requests[1].params = &params;
    requests[1].slot = STOPPED_SLOT;
    engine_start(&setup->witness, requests, 2);

    /* In an array, each request starts where the one before it ends. */
    const size_t size = offsetof(nextok_request, prompt);
    char *packed = pool_allocate(&setup->target.memory, 2 * size);
    SHORTEN(params, nextok_params, logit_bias);
    for (size_t i = 0; i < 2; i++) {
        requests[i].size = size;
        memcpy(packed + i * size, &requests[i], size);
    }
    engine_start(&setup->target, (const nextok_request *)packed, 2);
    check_slots(&setup->witness, &setup->target);
}

static void check_short_step(fixture *setup, operation kind) {
    call step = example_call(&setup->source, &setup->target.memory, kind, ROWS, NEXTOK_F32);
    step.arrays[DRAFT_PROBS] = step.arrays[ACCEPTED] = step.arrays[PATH] = absent;
    step.arrays[ENTROPY] = step.arrays[KEPT_COUNT] = step.arrays[KEPT_MASK] = absent;
    call expected = run_call(&setup->witness, &step);
    call placed = place_call(&setup->target, &step);
    call_options options = options_for(&setup->target, &placed);
    SHORTEN(options.results, nextok_results, entropy);
    SHORTEN(options.drafts, nextok_drafts, ends);
    SHORTEN(options.settings, nextok_settings, spread_seed);
    if (setup->stream == NULL) {
        SHORTEN(options.batch, nextok_batch, append);
    }
    MUST(invoke_with(&setup->target, &placed, &options));
    call actual = fetch_outputs(&setup->target, &placed);
    CHECK_OUTPUTS(&expected, &actual, 0);
}

static void check_short_config(void) {
    nextok_config config = nextok_default_config();
    size_t expected = 0;
    size_t actual = 0;
    config.vocab_size = VOCAB;
    MUST(nextok_sampler_memory_size(&config, &expected));
    SHORTEN(config, nextok_config, max_history);
    MUST(nextok_sampler_memory_size(&config, &actual));
    CHECK_EQUAL((int64_t)actual, (int64_t)expected);
}

static void check_short_history(backend on) {
    nextok_config config = config_for(on, VOCAB, 1);
    nextok_sampler *sampler = NULL;
    nextok_request *history = NULL;
    const nextok_request request = nextok_default_request();
    config.params_size = offsetof(nextok_params, typical_p);
    config.request_size = offsetof(nextok_request, output);
    MUST(nextok_sampler_create(&config, &sampler));
    MUST(nextok_sampler_start(sampler, &request, 1, NULL));
    MUST(nextok_sampler_history(sampler, 0, &history, NULL));
    CHECK_EQUAL((int64_t)history->params->size, (int64_t)config.params_size);
    CHECK_EQUAL((int64_t)history->size, (int64_t)config.request_size);
    nextok_history_free(history);
    nextok_sampler_destroy(sampler);
}

/* An option from a later release must not be dropped in silence. */
static void check_longer_params(fixture *setup) {
    struct {
        nextok_params known;
        int64_t unknown;
    } params = {nextok_default_params(), 1};
    nextok_request request = nextok_default_request();
    params.known.size = sizeof params;
    request.params = &params.known;
    check_refusal(setup, BAD_VALUE("params size"),
                  nextok_sampler_start(setup->target.sampler, &request, 1, setup->stream));
}

void option_structs_may_be_shorter(backend on) {
    fixture setup = fixture_create(on);
    check_short_requests(&setup);
    check_short_step(&setup, SAMPLER_SAMPLE);
    check_short_step(&setup, SAMPLER_VERIFY);
    check_short_step(&setup, STATELESS_SAMPLE);
    check_short_config();
    check_short_history(on);
    check_longer_params(&setup);
    fixture_destroy(&setup);
}
