/* Random arguments for the calls that take a batch. */
#include "parity.h"

#include <math.h>

/* How rarely an element of an array is invalid. */
#define BAD_ODDS 80

nextok_dtype random_index_type(scenario *run) {
    return one_in(&run->source.random, 2) ? NEXTOK_I32 : NEXTOK_I64;
}

nextok_dtype random_real_type(scenario *run) {
    static const nextok_dtype types[] = {NEXTOK_F32, NEXTOK_F32, NEXTOK_F16, NEXTOK_BF16,
                                         NEXTOK_BF16};
    return PICK(&run->source.random, types);
}

nextok_array random_array(scenario *run, nextok_dtype dtype, shape size) {
    rng *random = &run->source.random;
    layout spacing = {0, 0};
    spacing.offset = one_in(random, 3) ? random_below(random, 17) : 0;
    spacing.gap = one_in(random, 3) ? random_below(random, 10) : 0;
    return new_array(&run->memory, dtype, size, spacing);
}

/* One of the shapes that "a value a row" may take. */
static shape value_a_row(scenario *run, shape rows) {
    if (one_in(&run->source.random, 5)) {
        rows.ndim = random_below(&run->source.random, rows.ndim);
    }
    return rows;
}

/* A bad host scalar would be an error rather than a row's status. */
static bool spoil(scenario *run, nextok_array array) {
    return one_in(&run->source.random, BAD_ODDS) && array.ndim > 0;
}

/* Out of [-1, limit), and in 64 bits sometimes valid if cut to 32. */
static int64_t bad_index(scenario *run, nextok_array array, int64_t limit) {
    const int64_t choices[] = {limit, -2, INT32_MAX, INT32_MIN,
                               array.dtype == NEXTOK_I64 ? INT64_C(1) << 32 : limit + 1};
    return PICK(&run->source.random, choices);
}

static nextok_array random_indices(scenario *run, shape size, int64_t least, int64_t limit) {
    nextok_array indices = random_array(run, random_index_type(run), size);
    for (int64_t i = 0; i < element_count(indices); i++) {
        int64_t index = random_between(&run->source.random, least, limit - 1);
        set_integer(indices, i, spoil(run, indices) ? bad_index(run, indices, limit) : index);
    }
    return indices;
}

trial new_trial(scenario *run, operation kind, int64_t rows) {
    rng *random = &run->source.random;
    trial test = {.call.operation = kind, .rows = rows};
    int64_t host_share = random_below(random, 3); /* in halves */
    for (int i = FIRST_SMALL_INPUT; i < FIRST_OUTPUT; i++) {
        test.call.stays_on_host[i] = random_below(random, 2) < host_share;
    }
    return test;
}

void add_logits(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    int64_t count = shape_count(rows);
    int64_t width = run->source.vocab + (one_in(random, 4) ? random_between(random, 1, 70) : 0);
    nextok_array logits = random_array(run, random_real_type(run), with_axis(rows, width));
    if (rows.ndim == 1 && one_in(random, 20)) {
        logits = reversed(logits);
    }
    test->row_kinds = pool_allocate(&run->memory, (size_t)count * sizeof(char *));
    for (int64_t i = 0; i < count; i++) {
        test->row_kinds[i] =
            fill_logits(&run->source, row_of(logits, i), test->call.from_probabilities);
    }
    test->call.arrays[LOGITS] = logits;
}

void add_mask(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    if (!one_in(random, 3)) {
        return;
    }
    int64_t words = (run->source.vocab + 31) / 32;
    if (one_in(random, 3)) { /* narrow or wide */
        words = one_in(random, 2) ? random_between(random, 1, words)
                                  : words + (run->source.vocab > 7 ? 3 : 0);
    }
    int64_t count = shape_count(rows);
    if (rows.ndim == 2 || one_in(random, 2)) {
        count = random_between(random, 1, count + 2);
        test->call.arrays[MASK_ROWS] = random_indices(run, value_a_row(run, rows), -1, count);
    }
    nextok_dtype dtype = one_in(random, 2) ? NEXTOK_I32 : NEXTOK_U32;
    nextok_array mask = random_array(run, dtype, (shape){2, {count, words}});
    test->mask_kinds = pool_allocate(&run->memory, (size_t)count * sizeof(char *));
    for (int64_t i = 0; i < count; i++) {
        test->mask_kinds[i] = fill_mask(&run->source, slice(mask, i));
    }
    test->call.arrays[MASK] = mask;
}

/* Distinct slots, some of them stopped, with a few padding, bad and repeated ones. */
void add_slots(scenario *run, trial *test, int64_t count) {
    rng *random = &run->source.random;
    int64_t *order = pool_allocate(&run->memory, (size_t)run->slots * sizeof *order);
    nextok_array slots = random_array(run, random_index_type(run), (shape){1, {count}});
    random_order(random, order, run->slots);
    for (int64_t i = 0; i < count; i++) {
        int64_t slot = one_in(random, 40) ? order[random_below(random, count)] : order[i];
        slot = one_in(random, 40) ? -1 : slot;
        set_integer(slots, i, spoil(run, slots) ? bad_index(run, slots, run->slots + 1) : slot);
    }
    test->call.arrays[SLOTS] = slots;
}

void add_positions(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    nextok_dtype dtype = random_index_type(run);
    nextok_array positions = random_array(run, dtype, value_a_row(run, rows));
    for (int64_t i = 0; i < element_count(positions); i++) {
        int64_t position = random_below(random, one_in(random, 4) ? INT32_MAX : 100);
        if (dtype == NEXTOK_I64 && one_in(random, 8)) {
            position += random_below(random, 200) << 32;
        }
        set_integer(positions, i, spoil(run, positions) ? -1 : position);
    }
    test->call.arrays[POSITIONS] = positions;
}

static void maybe_add(scenario *run, trial *test, argument output, int64_t odds, shape size) {
    if (one_in(&run->source.random, odds)) {
        bool real = output == LOGPROB || output == ENTROPY;
        test->call.arrays[output] =
            random_array(run, real ? NEXTOK_F32 : random_index_type(run), size);
    }
}

void add_top_logprobs(scenario *run, call *request, shape rows) {
    static const int64_t counts[] = {1, 2, 5, 5, 20, 33, 100, NEXTOK_MAX_TOP_LOGPROBS};
    shape size = with_axis(rows, PICK(&run->source.random, counts));
    request->arrays[TOP_TOKENS] = random_array(run, random_index_type(run), size);
    request->arrays[TOP_LOGPROBS] = random_array(run, NEXTOK_F32, size);
}

/* Fast back ends choose their path by what is asked for, so many calls ask for tokens alone. */
void add_results(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    bool scoring = test->call.operation == STATELESS_SCORE;
    if (!scoring) {
        maybe_add(run, test, TOKENS, 1, rows);
    }
    test->call.logprobs_mode = one_in(random, 4) ? NEXTOK_LOGPROBS_RAW : random_below(random, 4);
    if (run->common) {
        test->call.logprobs_mode = NEXTOK_LOGPROBS_PROCESSED;
        maybe_add(run, test, LOGPROB, 3, rows);
        maybe_add(run, test, RANK, 6, rows);
        return;
    }
    if (scoring || (one_in(random, 2) && !test->call.from_probabilities)) {
        maybe_add(run, test, LOGPROB, 1, rows);
        maybe_add(run, test, RANK, random_between(random, 1, 2), rows);
        maybe_add(run, test, ENTROPY, 3, rows);
        if (one_in(random, 2)) {
            add_top_logprobs(run, &test->call, rows);
        }
    }
    if (one_in(random, 4)) {
        maybe_add(run, test, KEPT_COUNT, random_between(random, 1, 2), rows);
        if (one_in(random, 2)) {
            int64_t words = (run->source.vocab + 31) / 32 + one_in(random, 4);
            test->call.arrays[KEPT_MASK] = random_array(run, NEXTOK_I32, with_axis(rows, words));
        }
    }
}

static void add_values(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    call *request = &test->call;
    nextok_array logits = request->arrays[LOGITS];
    request->stage = (nextok_stage)random_below(random, 3);
    request->in_place =
        one_in(random, 4) && !present(request->arrays[LOGITS_ROWS]) && logits.strides[0] > 0;
    if (request->in_place) {
        request->arrays[VALUES] = logits;
    } else {
        shape size = with_axis(rows, run->source.vocab + one_in(random, 4));
        request->arrays[VALUES] = random_array(run, random_real_type(run), size);
    }
}

/* The logits, the mask and the outputs: what calls with and without slots share. */
static void add_batch(scenario *run, trial *test, shape rows) {
    rng *random = &run->source.random;
    operation kind = test->call.operation;
    if (rows.ndim == 1 && one_in(random, 6)) {
        int64_t count = random_between(random, 1, test->rows + 2);
        add_logits(run, test, (shape){1, {count}});
        test->call.arrays[LOGITS_ROWS] = random_indices(run, rows, 0, count);
    } else {
        add_logits(run, test, rows);
    }
    add_mask(run, test, rows);
    if (kind == SAMPLER_PROCESS || kind == STATELESS_PROCESS) {
        add_values(run, test, rows);
    } else {
        add_results(run, test, rows);
    }
    if (!one_in(random, 20)) {
        maybe_add(run, test, STATUS, 1, rows);
    }
}

trial sampler_trial(scenario *run, operation kind) {
    rng *random = &run->source.random;
    shape rows = {1, {run->batch}};
    trial test = new_trial(run, kind, run->batch);
    add_batch(run, &test, rows);
    add_slots(run, &test, run->batch);
    if (kind == SAMPLER_SAMPLE && one_in(random, 4)) {
        add_positions(run, &test, rows);
    }
    if (kind == SAMPLER_SAMPLE && one_in(random, 3)) {
        nextok_dtype dtype = one_in(random, 2) ? NEXTOK_BOOL : random_index_type(run);
        nextok_array append = random_array(run, dtype, value_a_row(run, rows));
        for (int64_t i = 0; i < element_count(append); i++) {
            set_integer(append, i, one_in(random, 2));
        }
        test.call.arrays[APPEND] = append;
    }
    return test;
}

static void set_setting(scenario *run, argument which, nextok_array array, int64_t index) {
    static const float bad_reals[] = {-1, NAN, INFINITY};
    nextok_params params = random_cuts(&run->source);
    bool bad = which != SEED && spoil(run, array);
    if (is_real(array)) {
        float share = which == TOP_P ? params.top_p : params.min_p;
        float value = which == TEMPERATURE ? params.temperature : share;
        set_real(array, index, bad ? PICK(&run->source.random, bad_reals) : value);
    } else {
        int64_t count = which == TOP_K ? params.top_k : params.convention;
        int64_t value = which == SEED ? (int64_t)params.seed : count;
        set_integer(array, index, bad ? -2 : value);
    }
}

static void add_setting(scenario *run, trial *test, argument which, shape size) {
    nextok_dtype dtype = random_index_type(run);
    if (which == TEMPERATURE || which == TOP_P || which == MIN_P) {
        dtype = one_in(&run->source.random, 4) ? NEXTOK_F64 : NEXTOK_F32;
    } else if (which == SEED && one_in(&run->source.random, 2)) {
        dtype = NEXTOK_U64;
    }
    nextok_array array = random_array(run, dtype, size);
    for (int64_t i = 0; i < element_count(array); i++) {
        set_setting(run, which, array, i);
    }
    test->call.arrays[which] = array;
}

/* A rank depends on how ties fall, so other tokens, near and far, get this one's logit. */
static void tie_with(scenario *run, nextok_array logits, int64_t token) {
    rng *random = &run->source.random;
    for (int64_t i = random_between(random, 1, 40); i > 0; i--) {
        int64_t near =
            (token + run->source.vocab - 1 + random_below(random, 3)) % run->source.vocab;
        int64_t other = one_in(random, 8) ? near : random_token(&run->source);
        memmove(element(logits, other), element(logits, token), element_size(logits));
    }
}

static void add_scored_tokens(scenario *run, trial *test, shape rows) {
    nextok_array tokens = random_array(run, random_index_type(run), rows);
    for (int64_t i = 0; i < element_count(tokens); i++) {
        int64_t token = one_in(&run->source.random, 20) ? -100 : random_token(&run->source);
        set_integer(tokens, i, spoil(run, tokens) ? run->source.vocab : token);
        if (token >= 0 && !present(test->call.arrays[LOGITS_ROWS]) &&
            one_in(&run->source.random, 2)) {
            tie_with(run, row_of(test->call.arrays[LOGITS], i), token);
        }
    }
    test->call.arrays[GIVEN] = tokens;
}

trial stateless_trial(scenario *run, operation kind) {
    rng *random = &run->source.random;
    shape rows = {1, {run->batch}};
    if (one_in(random, 5)) {
        int64_t length = random_between(random, 1, run->batch < 5 ? run->batch : 5);
        rows = (shape){2, {run->batch / length, length}};
    }
    trial test = new_trial(run, kind, shape_count(rows));
    test.call.from_probabilities = kind != STATELESS_SCORE && one_in(random, 4);
    add_batch(run, &test, rows);
    bool host_scalars = one_in(random, 3); /* then the host plans once for all rows */
    for (argument which = test.call.from_probabilities ? TOP_K : TEMPERATURE; which < SEED;
         which++) {
        if (!one_in(random, 5)) {
            add_setting(run, &test, which, host_scalars ? (shape){0, {0}} : value_a_row(run, rows));
            test.call.stays_on_host[which] |= host_scalars;
        }
    }
    if (kind == STATELESS_SAMPLE) {
        add_setting(run, &test, SEED, value_a_row(run, rows));
        add_positions(run, &test, rows);
        test.call.spread_seed = one_in(random, 4);
    } else if (kind == STATELESS_SCORE) {
        add_scored_tokens(run, &test, rows);
    }
    return test;
}
