/* What happens to slots between steps, done alike on every engine. */
#include "parity.h"

#include <inttypes.h>
#include <stdio.h>

static bool follows_repeats(const nextok_params *params) {
    return params->dry_multiplier > 0 || params->no_repeat_ngram_size > 0 ||
           params->bad_words_length > 0;
}

/* Counting padding, which takes room when the ids are in device memory. */
static nextok_array random_history(scenario *run, int64_t room, bool repetitive) {
    rng *random = &run->source.random;
    const int64_t limits[] = {0, 3, 3, 20, 100, 2048, run->slots > 40 ? 300 : room};
    int64_t limit = PICK(random, limits);
    limit = limit < room ? limit : room;
    if (one_in(random, 8)) {
        return absent;
    }
    shape size = {1, {one_in(random, 3) ? limit : random_below(random, limit + 1)}};
    nextok_array tokens = random_array(run, random_index_type(run), size);
    if (repetitive && !one_in(random, 5)) {
        fill_repeats(&run->source, tokens);
    } else {
        fill_tokens(&run->source, tokens, one_in(random, 5));
    }
    hide_a_token(&run->source, tokens);
    return tokens;
}

typedef void add_samplers(workload *source, pool *owner, nextok_params *params);

static void make_common(scenario *run, nextok_params *params) {
    params->allowed_tokens = NULL;
    params->allowed_token_count = 0;
    params->top_k = params->top_k > 64 ? random_between(&run->source.random, 1, 64) : params->top_k;
    params->repetition_penalty = fmaxf(params->repetition_penalty, 1);
    params->frequency_penalty = fabsf(params->frequency_penalty);
    params->presence_penalty = fabsf(params->presence_penalty);
}

static nextok_request random_request(scenario *run, int64_t slot, add_samplers *add_others) {
    nextok_params *params = pool_allocate(&run->memory, sizeof *params);
    nextok_request request = nextok_default_request();
    *params = random_params(&run->source, &run->memory);
    if (random_below(&run->source.random, 100) < run->other_samplers) {
        add_others(&run->source, &run->memory, params);
    }
    if (run->common) {
        make_common(run, params);
    }
    bool repetitive = follows_repeats(params);
    request.slot = slot;
    request.params = params;
    request.prompt = random_history(run, run->max_history, repetitive);
    request.output =
        random_history(run, run->max_history - element_count(request.prompt), repetitive);
    return request;
}

/* Bit 0 of `moves` puts the prompt on the engine's device, and bit 1 the output. */
static nextok_request place_request(engine *target, nextok_request request, uint64_t moves) {
    if (moves & 1) {
        request.prompt = move_to(&target->memory, request.prompt, target->config.device);
    }
    if (moves & 2) {
        request.output = move_to(&target->memory, request.output, target->config.device);
    }
    return request;
}

static void start_requests(scenario *run, const nextok_request *requests, int64_t count) {
    nextok_request *placed = pool_allocate(&run->memory, (size_t)count * sizeof *placed);
    uint64_t seed = random_bits(&run->source.random);
    for (int e = 0; e < run->engine_count; e++) {
        engine *target = &run->engines[e];
        rng moves = {seed};
        for (int64_t i = 0; i < count; i++) {
            bool moved = one_in(&moves, 3);
            placed[i] = place_request(target, requests[i], moved ? random_bits(&moves) : 0);
            run->running[requests[i].slot] = true;
        }
        expect_success(
            run, target, "start",
            nextok_sampler_start(target->sampler, placed, (size_t)count, target->memory.stream));
    }
}

static void start_random_slots(scenario *run, int64_t count) {
    nextok_request *requests = pool_allocate(&run->memory, (size_t)count * sizeof *requests);
    int64_t *order = pool_allocate(&run->memory, (size_t)run->slots * sizeof *order);
    random_order(&run->source.random, order, run->slots);
    for (int64_t i = 0; i < count; i++) {
        requests[i] = random_request(run, order[i], add_other_samplers);
    }
    start_requests(run, requests, count);
}

void start_all_slots(scenario *run) {
    start_random_slots(run, run->slots - one_in(&run->source.random, 8));
}

/* Strong penalties of either sign over a window that a chain of drafts outruns, and stop tokens
 * whose ban ends within such a chain. */
static nextok_request sensitive_request(scenario *run, int64_t slot) {
    static const float factors[] = {1, 1.3F, 2, 0.8F, 0.5F};
    static const float amounts[] = {0, 0.5F, 2, 20, -0.5F, -2, -20};
    static const int64_t windows[] = {1, 2, 3, 7, 16, INT32_MAX, INT32_MAX};
    rng *random = &run->source.random;
    nextok_request request = random_request(run, slot, add_stateful_samplers);
    nextok_params *params = pool_allocate(&run->memory, sizeof *params);
    *params = *request.params;
    params->repetition_penalty = PICK(random, factors);
    params->frequency_penalty = PICK(random, amounts);
    params->presence_penalty = PICK(random, amounts);
    params->penalty_window = PICK(random, windows);
    if (one_in(random, 3)) {
        params->stop_tokens = run->source.favourites;
        params->stop_token_count = (size_t)random_between(random, 1, 2);
        params->min_tokens = element_count(request.output) + random_below(random, 18);
    }
    request.params = params;
    return request;
}

void start_sensitive_requests(scenario *run, nextok_array slots) {
    for (int64_t i = 0; i < element_count(slots); i++) {
        int64_t slot = get_integer(slots, i);
        if (slot >= 0 && slot < run->slots) {
            nextok_request request = sensitive_request(run, slot);
            start_requests(run, &request, 1);
        }
    }
}

static void update_slot(scenario *run, int64_t slot) {
    rng *random = &run->source.random;
    nextok_request request =
        random_request(run, slot, one_in(random, 2) ? add_other_samplers : add_stateful_samplers);
    nextok_params params = *request.params;
    uint64_t moves = random_bits(random);
    params.has_seed = one_in(random, 2);
    request.params = one_in(random, 3) ? NULL : &params;
    request.prompt = one_in(random, 3) ? request.prompt : absent;
    request.output = one_in(random, 3) ? request.output : absent;
    for (int e = 0; e < run->engine_count; e++) {
        engine *target = &run->engines[e];
        nextok_request placed = place_request(target, request, moves);
        expect_success(run, target, "update",
                       nextok_sampler_update(target->sampler, &placed, target->memory.stream));
    }
}

static void fork_slot(scenario *run, int64_t source, int64_t destination) {
    uint64_t seed = random_bits(&run->source.random);
    for (int e = 0; e < run->engine_count; e++) {
        engine *target = &run->engines[e];
        expect_success(run, target, "fork",
                       nextok_sampler_fork(target->sampler, source, destination, &seed,
                                           target->memory.stream));
    }
    run->running[destination] = true;
}

static void resume_slot(scenario *run, int64_t source, int64_t destination) {
    nextok_request *history = NULL;
    MUST(nextok_sampler_history(run->engines[0].sampler, source, &history, NULL));
    nextok_request request = *history;
    request.slot = destination;
    start_requests(run, &request, 1);
    nextok_request *resumed = NULL;
    MUST(nextok_sampler_history(run->engines[0].sampler, destination, &resumed, NULL));
    if (!CHECK(same_request(history, resumed), "a resumed request has another history")) {
        run->failed = true;
        print_request("before", history);
        print_request("after", resumed);
        print_replay_command(run);
    }
    nextok_history_free(resumed);
    nextok_history_free(history);
}

static void stop_slot(scenario *run, int64_t slot) {
    for (int e = 0; e < run->engine_count; e++) {
        engine *target = &run->engines[e];
        expect_success(run, target, "stop",
                       nextok_sampler_stop(target->sampler, slot, target->memory.stream));
    }
    run->running[slot] = false;
}

/* Distinct running slots and padding rows: any other slot is refused in host memory. */
static nextok_array running_slots(scenario *run, int64_t count) {
    int64_t *order = pool_allocate(&run->memory, (size_t)run->slots * sizeof *order);
    nextok_array slots = random_array(run, random_index_type(run), (shape){1, {count}});
    random_order(&run->source.random, order, run->slots);
    for (int64_t i = 0; i < count; i++) {
        set_integer(slots, i, run->running[order[i]] ? order[i] : -1);
    }
    return slots;
}

static void append_or_rewind(scenario *run, operation kind) {
    static const int64_t lengths[] = {1, 1, 2, 3, 5, 12, 70, 1500};
    rng *random = &run->source.random;
    shape rows = {1, {random_between(random, 1, run->slots)}};
    trial test = new_trial(run, kind, rows.sizes[0]);
    nextok_array *arrays = test.call.arrays;
    arrays[SLOTS] = running_slots(run, test.rows);
    if (kind == SAMPLER_APPEND) {
        shape size = one_in(random, 3) ? rows : with_axis(rows, PICK(random, lengths));
        arrays[GIVEN] = random_array(run, random_index_type(run), size);
        if (one_in(random, 3)) {
            fill_repeats(&run->source, arrays[GIVEN]);
        } else {
            fill_tokens(&run->source, arrays[GIVEN], one_in(random, 2));
        }
    } else {
        shape size = one_in(random, 4) ? (shape){0, {0}} : rows;
        arrays[GIVEN] = random_array(run, random_index_type(run), size);
        for (int64_t i = 0; i < element_count(arrays[GIVEN]); i++) {
            set_integer(arrays[GIVEN], i, random_below(random, PICK(random, lengths) + 1));
        }
    }
    if (one_in(random, 2)) {
        arrays[STATUS] = random_array(run, random_index_type(run), rows);
    }
    compare_trial(run, &test);
}

void change_slots(scenario *run) {
    enum { START, APPEND_TOKENS, REWIND, UPDATE, FORK, RESUME, STOP };
    static const char *const names[] = {"start", "append", "rewind", "update",
                                        "fork",  "resume", "stop"};
    static const int changes[] = {START,  START,  START,  APPEND_TOKENS, APPEND_TOKENS, REWIND,
                                  REWIND, UPDATE, UPDATE, FORK,          RESUME,        STOP};
    rng *random = &run->source.random;
    int64_t slot = random_below(random, run->slots);
    int64_t other = (slot + random_between(random, 1, run->slots - 1)) % run->slots;
    int change = run->running[slot] ? PICK(random, changes) : START;
    if (run->options->verbose) {
        printf("scenario %" PRId64 ": %s\n", run->number, names[change]);
        (void)fflush(stdout);
    }
    switch (change) {
    case START:
        start_random_slots(run, random_between(random, 1, run->slots));
        break;
    case UPDATE:
        update_slot(run, slot);
        break;
    case FORK:
        fork_slot(run, slot, other);
        break;
    case RESUME:
        resume_slot(run, slot, other);
        break;
    case STOP:
        stop_slot(run, slot);
        break;
    default:
        append_or_rewind(run, change == REWIND ? SAMPLER_REWIND : SAMPLER_APPEND);
    }
    /* Reading a history waits for the device, which would hide a missing order between calls. */
    if (one_in(random, 2)) {
        compare_slot(run, slot, names[change]);
        compare_slot(run, other, names[change]);
    }
}
