/* Makes each call on every engine, and compares. */
#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

#define MOST_CALLS 24

/* A back end must refuse what the reference refuses. Returns whether the call was taken. */
static bool check_answers(const session *run, const char *what, const nextok_error *errors) {
    CHECK(errors[0] <= NEXTOK_ERROR_TYPE, "%s failed: %s", what, nextok_last_error());
    for (int e = 1; e < run->engine_count; e++) {
        CHECK(errors[e] == errors[0], "%s gave error %d on %s, but %d on the reference", what,
              (int)errors[e], run->engines[e].config.backend, (int)errors[0]);
    }
    return errors[0] == NEXTOK_OK;
}

/* ---- Requests ------------------------------------------------------------------------------- */

static nextok_request take_request(session *run) {
    nextok_request request = nextok_default_request();
    nextok_params *params = pool_allocate(&run->memory, sizeof *params);
    const int64_t base = take_below(run, 4);
    *params = base % 2 ? random_params(&run->source, &run->memory) : nextok_default_params();
    if (base >= 2) {
        add_other_samplers(&run->source, &run->memory, params);
    }
    params->has_seed = true;
    for (int64_t i = take_below(run, 6); i > 0; i--) {
        mutate_params(run, params);
    }
    request.slot = take_slot(run);
    request.params = params;
    request.prompt = take_below(run, 2) ? take_tokens(run, NEXTOK_I32) : absent;
    request.output = take_below(run, 2) ? take_tokens(run, NEXTOK_I64) : absent;
    const int64_t flaw = take_below(run, 16);
    if (flaw == 14) {
        mutate_array(run, &request.output, 2);
    } else if (flaw == 15) {
        spoil_descriptor(run, &request.prompt);
    }
    return request;
}

static bool start(session *run, const nextok_request *requests, size_t count) {
    nextok_error errors[MAX_BACKENDS] = {NEXTOK_OK};
    for (int e = 0; e < run->engine_count; e++) {
        errors[e] = nextok_sampler_start(run->engines[e].sampler, requests, count, NULL);
    }
    return check_answers(run, "start", errors);
}

static bool fuzz_start(session *run) {
    nextok_request requests[2];
    const size_t count = take_below(run, 4) == 3 ? 2 : 1;
    for (size_t i = 0; i < count; i++) {
        requests[i] = take_request(run);
    }
    return start(run, requests, count);
}

/* Whatever a slot holds, starting its history must be taken, and give that history again. */
static bool fuzz_resume(session *run) {
    nextok_sampler *reference = run->engines[0].sampler;
    nextok_request *history = NULL;
    nextok_request *again = NULL;
    if (nextok_sampler_history(reference, take_slot(run), &history, NULL) != NEXTOK_OK) {
        return false;
    }
    nextok_request request = *history;
    request.slot = take_below(run, run->slots);
    if (CHECK(start(run, &request, 1), "a history was refused: %s", nextok_last_error())) {
        MUST(nextok_sampler_history(reference, request.slot, &again, NULL));
        CHECK(same_request(history, again), "a resumed request has another history");
    }
    nextok_history_free(again);
    nextok_history_free(history);
    return true;
}

static bool fuzz_update(session *run) {
    nextok_error errors[MAX_BACKENDS] = {NEXTOK_OK};
    nextok_request request = take_request(run);
    request.params = take_below(run, 3) == 2 ? NULL : request.params;
    for (int e = 0; e < run->engine_count; e++) {
        errors[e] = nextok_sampler_update(run->engines[e].sampler, &request, NULL);
    }
    return check_answers(run, "update", errors);
}

static bool fuzz_fork_or_stop(session *run) {
    nextok_error errors[MAX_BACKENDS] = {NEXTOK_OK};
    const bool stops = take_below(run, 4) == 3;
    const int64_t source = take_slot(run);
    const int64_t destination = take_slot(run);
    const uint64_t seed = (uint64_t)take_integer(run);
    for (int e = 0; e < run->engine_count; e++) {
        nextok_sampler *sampler = run->engines[e].sampler;
        errors[e] = stops ? nextok_sampler_stop(sampler, source, NULL)
                          : nextok_sampler_fork(sampler, source, destination, &seed, NULL);
    }
    return check_answers(run, stops ? "stop" : "fork", errors);
}

/* ---- Calls with arrays ---------------------------------------------------------------------- */

/* The examples are padded chains with probabilities, whose drafts are seldom drawn. */
static void vary_drafts(session *run, call *verify) {
    nextok_array *arrays = verify->arrays;
    const int64_t requests = element_count(arrays[SLOTS]);
    const int64_t style = take_below(run, 4);
    fill_repeats(&run->source, arrays[GIVEN]);
    arrays[DRAFT_PROBS] = style == 0 ? arrays[DRAFT_PROBS] : absent;
    if (style == 2) {
        arrays[PARENTS] = new_matrix(&run->memory, NEXTOK_I32, requests, EXAMPLE_DRAFTS);
        for (int64_t i = 0; i < requests * EXAMPLE_DRAFTS; i++) {
            set_integer(arrays[PARENTS], i, take_below(run, EXAMPLE_DRAFTS + 1) - 1);
        }
    } else if (style == 3) {
        arrays[ENDS] = new_vector(&run->memory, NEXTOK_I32, requests);
        for (int64_t i = 0; i < requests; i++) {
            set_integer(arrays[ENDS], i, (i + 1) * EXAMPLE_DRAFTS);
        }
        arrays[GIVEN] =
            nextok_vector(arrays[GIVEN].data, NEXTOK_I32, NEXTOK_CPU, requests * EXAMPLE_DRAFTS);
        arrays[LOGITS] =
            nextok_matrix(arrays[LOGITS].data, (nextok_dtype)arrays[LOGITS].dtype, NEXTOK_CPU,
                          requests * (EXAMPLE_DRAFTS + 1), run->source.vocab);
    }
}

static call take_call(session *run, operation kind) {
    const int64_t rows = 1 + take_below(run, run->slots);
    const nextok_dtype dtype = (nextok_dtype)(NEXTOK_F32 + take_below(run, 3));
    call request = example_call(&run->source, &run->memory, kind, rows, dtype);
    if (kind == SAMPLER_VERIFY) {
        vary_drafts(run, &request);
    }
    /* Fast back ends choose their path by what is asked for. */
    const int64_t omitted = take_below(run, 8);
    request.arrays[MASK] = omitted & 1 ? request.arrays[MASK] : absent;
    for (int i = KEPT_COUNT; i < ARGUMENT_COUNT; i++) {
        const bool kept = i == VALUES || (omitted & (i <= KEPT_MASK ? 2 : 4));
        request.arrays[i] = kept ? request.arrays[i] : absent;
    }
    for (int64_t i = take_below(run, 5); i > 0; i--) {
        const int64_t which = take_below(run, 3) == 0 ? LOGITS : take_below(run, ARGUMENT_COUNT);
        mutate_array(run, &request.arrays[which], rows);
    }
    const int64_t flags = take_below(run, 32);
    request.spread_seed = flags & 1;
    request.from_probabilities = (flags & 6) == 6;
    request.arrays[TEMPERATURE] = flags % 8 == 6 ? absent : request.arrays[TEMPERATURE];
    request.logprobs_mode = flags == 31 ? take_integer(run) : request.logprobs_mode;
    request.stage = flags == 30 ? (nextok_stage)take_below(run, 4) : request.stage;
    return request;
}

static void check_tokens(const session *run, const call *result) {
    const nextok_array tokens = result->arrays[TOKENS];
    const operation kind = result->operation;
    if (kind == SAMPLER_SAMPLE || kind == STATELESS_SAMPLE || kind == SAMPLER_VERIFY) {
        for (int64_t i = 0; i < element_count(tokens); i++) {
            const int64_t token = get_integer(tokens, i);
            CHECK(token >= (kind == SAMPLER_VERIFY ? -1 : 0) && token < run->source.vocab,
                  "%s gave token %lld", operation_names[kind], (long long)token);
        }
    }
}

static bool fuzz_call(session *run, operation kind) {
    nextok_error errors[MAX_BACKENDS] = {NEXTOK_OK};
    call results[MAX_BACKENDS];
    const call request = take_call(run, kind);
    const int64_t spoiled = take_below(run, 16) == 15 ? take_below(run, ARGUMENT_COUNT) : -1;
    nextok_array descriptor = spoiled < 0 ? absent : request.arrays[spoiled];
    if (spoiled >= 0) {
        spoil_descriptor(run, &descriptor);
    }
    for (int e = 0; e < run->engine_count; e++) {
        results[e] = place_call(&run->engines[e], &request);
        call given = results[e];
        if (spoiled >= 0) {
            given.arrays[spoiled] = descriptor;
            given.arrays[spoiled].data = descriptor.data ? results[e].arrays[spoiled].data : NULL;
        }
        errors[e] = invoke(&run->engines[e], &given);
    }
    const bool taken = check_answers(run, operation_names[kind], errors);
    const bool unseeded = kind == STATELESS_SAMPLE && !present(request.arrays[SEED]);
    for (int e = 0; e < run->engine_count; e++) {
        CHECK_OUTPUTS(!taken ? &request : &results[unseeded ? e : 0], &results[e], 0);
        if (taken) {
            check_tokens(run, &results[e]);
        }
    }
    return taken;
}

/* ---- A session ------------------------------------------------------------------------------ */

/* Returns whether the call may have changed a slot. */
static bool fuzz_any_call(session *run) {
    static bool (*const slot_calls[])(session *) = {fuzz_start,  fuzz_start,  fuzz_start,
                                                    fuzz_update, fuzz_resume, fuzz_fork_or_stop};
    static const operation steps[] = {SAMPLER_SAMPLE,  SAMPLER_SAMPLE,   SAMPLER_SAMPLE,
                                      SAMPLER_VERIFY,  SAMPLER_VERIFY,   SAMPLER_APPEND,
                                      SAMPLER_REWIND,  SAMPLER_PROCESS,  STATELESS_SAMPLE,
                                      STATELESS_SCORE, STATELESS_PROCESS};
    const int64_t choice = take_below(run, COUNT(steps) + COUNT(slot_calls) + 1);
    if (choice < COUNT(steps)) {
        return fuzz_call(run, steps[choice]) && steps[choice] != SAMPLER_PROCESS &&
               steps[choice] < STATELESS_SAMPLE;
    }
    if (choice < COUNT(steps) + COUNT(slot_calls)) {
        return slot_calls[choice - COUNT(steps)](run);
    }
    fuzz_operator(run);
    return false;
}

static void make_one_call(session *run) {
    nextok_request *before[MOST_SLOTS] = {NULL};
    for (int64_t slot = 0; slot < run->slots; slot++) {
        (void)nextok_sampler_history(run->engines[0].sampler, slot, &before[slot], NULL);
    }
    const bool may_differ = fuzz_any_call(run);
    for (int64_t slot = 0; slot < run->slots; slot++) {
        CHECK(may_differ || slot_holds(&run->engines[0], slot, before[slot]),
              "a refused or reading call changed slot %d", (int)slot);
        nextok_history_free(before[slot]);
    }
    for (int e = 0; e < run->engine_count; e++) {
        if (e > 0) {
            check_slots(&run->engines[0], &run->engines[e]);
        }
        pool_release(&run->engines[e].memory);
    }
    pool_release(&run->memory);
}

static void create_engines(session *run) {
    /* The longer rows reach the fast back ends' fallbacks, and the shorter ones are quicker. */
    static const int64_t vocabs[] = {40, 40, 70, 70, 300, 300, 1100, 5000};
    const int64_t vocab = 1 + take_below(run, TAKE_ONE_OF(run, vocabs));
    run->source = new_workload(take_bits(run, 2), vocab);
    run->slots = 1 + take_below(run, MOST_SLOTS);
    nextok_config config = config_for(reference_backend, vocab, run->slots);
    config.max_history = 1 + take_below(run, 80);
    config.fallback_token = take_below(run, vocab);
    config.threads = 1;
    if (take_below(run, 4) == 3) {
        config.max_logit_bias = take_below(run, 6);
        config.max_stop_tokens = take_below(run, 6);
        config.max_sequence_tokens = take_below(run, 24);
    }
    backend backends[MAX_BACKENDS];
    for (int i = 0, count = list_backends(backends); i < count; i++) {
        if (backends[i].device == NEXTOK_CPU) {
            config.backend = backends[i].name;
            run->engines[run->engine_count++] = engine_create(config);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    session run = {.bytes = bytes, .byte_count = size};
    create_engines(&run);
    for (int64_t slot = 0; slot < run.slots; slot++) {
        nextok_request request = take_request(&run);
        request.slot = slot;
        start(&run, &request, 1);
    }
    for (int i = 0; i < MOST_CALLS && run.byte_count > 0 && failure_count() == 0; i++) {
        make_one_call(&run);
    }
    pool_release(&run.memory);
    for (int e = 0; e < run.engine_count; e++) {
        engine_destroy(&run.engines[e]);
    }
    if (failure_count() > 0) {
        (void)fflush(stdout);
        abort(); /* libFuzzer then saves the input */
    }
    return 0;
}
