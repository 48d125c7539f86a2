#include "examples.h"

nextok_request *example_requests(workload *source, pool *owner, int64_t count) {
    nextok_request *requests = pool_allocate(owner, (size_t)count * sizeof *requests);
    nextok_params *params = pool_allocate(owner, (size_t)count * sizeof *params);
    for (int64_t i = 0; i < count; i++) {
        params[i] = random_params(source, owner);
        if (one_in(&source->random, 2)) {
            add_other_samplers(source, owner, &params[i]);
        }
        requests[i] = nextok_default_request();
        requests[i].slot = i;
        requests[i].params = &params[i];
        requests[i].prompt = new_vector(owner, NEXTOK_I32, 20);
        requests[i].output = new_vector(owner, NEXTOK_I64, 5);
        fill_tokens(source, requests[i].prompt, true);
        fill_tokens(source, requests[i].output, false);
        if (one_in(&source->random, 2)) {
            fill_repeats(source, requests[i].prompt);
            fill_repeats(source, requests[i].output);
        }
    }
    return requests;
}

static nextok_array dense(pool *owner, nextok_dtype dtype, shape size) {
    return new_array(owner, dtype, size, (layout){0, 0});
}

static nextok_array counting(pool *owner, int64_t count) {
    nextok_array numbers = new_vector(owner, NEXTOK_I32, count);
    for (int64_t i = 0; i < count; i++) {
        set_integer(numbers, i, i);
    }
    return numbers;
}

static nextok_array some_tokens(workload *source, pool *owner, shape size) {
    nextok_array tokens = dense(owner, NEXTOK_I32, size);
    fill_tokens(source, tokens, false);
    return tokens;
}

static void add_rows(workload *source, pool *owner, call *example, shape rows, nextok_dtype dtype) {
    nextok_array *arrays = example->arrays;
    arrays[LOGITS] = dense(owner, dtype, with_axis(rows, source->vocab));
    arrays[MASK] = new_matrix(owner, NEXTOK_I32, shape_count(rows), (source->vocab + 31) / 32);
    for (int64_t i = 0; i < shape_count(rows); i++) {
        fill_logits(source, row_of(arrays[LOGITS], i), false);
        fill_mask(source, slice(arrays[MASK], i));
    }
}

static void add_all_results(workload *source, pool *owner, call *example, shape rows) {
    nextok_array *arrays = example->arrays;
    example->logprobs_mode = random_below(&source->random, 4);
    if (example->operation != STATELESS_SCORE) {
        arrays[TOKENS] = dense(owner, NEXTOK_I32, rows);
    }
    arrays[LOGPROB] = dense(owner, NEXTOK_F32, rows);
    arrays[RANK] = dense(owner, NEXTOK_I64, rows);
    arrays[TOP_TOKENS] = dense(owner, NEXTOK_I32, with_axis(rows, EXAMPLE_TOP_LOGPROBS));
    arrays[TOP_LOGPROBS] = dense(owner, NEXTOK_F32, with_axis(rows, EXAMPLE_TOP_LOGPROBS));
    arrays[ENTROPY] = dense(owner, NEXTOK_F32, rows);
    arrays[KEPT_COUNT] = dense(owner, NEXTOK_I32, rows);
    arrays[KEPT_MASK] = dense(owner, NEXTOK_U32, with_axis(rows, (source->vocab + 31) / 32));
}

static void add_settings(workload *source, pool *owner, call *example, int64_t rows) {
    nextok_array *arrays = example->arrays;
    arrays[TEMPERATURE] = new_vector(owner, NEXTOK_F32, rows);
    arrays[TOP_K] = new_vector(owner, NEXTOK_I64, rows);
    arrays[TOP_P] = new_vector(owner, NEXTOK_F32, rows);
    arrays[MIN_P] = new_vector(owner, NEXTOK_F64, rows);
    arrays[CONVENTION] = new_vector(owner, NEXTOK_I32, rows);
    if (example->operation == STATELESS_SAMPLE) {
        arrays[SEED] = new_vector(owner, NEXTOK_U64, rows);
        arrays[POSITIONS] = counting(owner, rows);
    }
    for (int64_t i = 0; i < rows; i++) {
        nextok_params params = random_cuts(source);
        set_real(arrays[TEMPERATURE], i, params.temperature);
        set_integer(arrays[TOP_K], i, params.top_k);
        set_real(arrays[TOP_P], i, params.top_p);
        set_real(arrays[MIN_P], i, params.min_p);
        set_integer(arrays[CONVENTION], i, params.convention);
        if (present(arrays[SEED])) {
            set_integer(arrays[SEED], i, (int64_t)params.seed);
        }
    }
}

/* A drafter this unsure of every token has most of its drafts accepted, if they can be drawn. */
static void add_drafts(workload *source, pool *owner, call *example, int64_t requests) {
    nextok_array *arrays = example->arrays;
    shape drafts = {2, {requests, EXAMPLE_DRAFTS}};
    arrays[GIVEN] = some_tokens(source, owner, drafts);
    arrays[DRAFT_PROBS] = dense(owner, NEXTOK_F32, with_axis(drafts, source->vocab));
    arrays[ACCEPTED] = new_vector(owner, NEXTOK_I32, requests);
    arrays[PATH] = dense(owner, NEXTOK_I32, drafts);
    float *probs = arrays[DRAFT_PROBS].data;
    for (int64_t i = 0; i < element_count(arrays[DRAFT_PROBS]); i++) {
        probs[i] = 1 / (float)source->vocab;
    }
}

call example_call(workload *source, pool *owner, operation kind, int64_t rows, nextok_dtype dtype) {
    call example = {.operation = kind};
    nextok_array *arrays = example.arrays;
    shape size = {1, {rows}};
    arrays[STATUS] = new_vector(owner, NEXTOK_I32, rows);
    if (kind >= STATELESS_SAMPLE) {
        add_settings(source, owner, &example, rows);
    } else {
        arrays[SLOTS] = counting(owner, rows);
    }
    switch (kind) {
    case SAMPLER_APPEND:
        arrays[GIVEN] = some_tokens(source, owner, with_axis(size, 3));
        return example;
    case SAMPLER_REWIND:
        arrays[GIVEN] = counting(owner, rows);
        return example;
    case SAMPLER_VERIFY:
        add_drafts(source, owner, &example, rows);
        size = with_axis(size, EXAMPLE_DRAFTS + 1);
        break;
    case STATELESS_SCORE:
        arrays[GIVEN] = some_tokens(source, owner, size);
        break;
    default:
        break;
    }
    add_rows(source, owner, &example, size, dtype);
    if (kind == SAMPLER_PROCESS || kind == STATELESS_PROCESS) {
        example.stage = (nextok_stage)random_below(&source->random, 3);
        arrays[VALUES] = new_matrix(owner, dtype, rows, source->vocab);
    } else {
        add_all_results(source, owner, &example, size);
    }
    return example;
}
