/* Runs a call on every engine, and explains any disagreement. */
#include "parity.h"

#include <inttypes.h>
#include <stdio.h>

#define SHOWN_ELEMENTS 10
#define MOST_REPLAYED_ROWS 6

/* ---- Reports -------------------------------------------------------------------------------- */

static void print_heading(const scenario *run, const char *what) {
    printf("scenario %" PRId64 ", call %" PRId64 ": %s, vocabulary %" PRId64 ", batch %" PRId64
           ", max_history %" PRId64 "\n",
           run->number, run->call_number, what, run->source.vocab, run->batch, run->max_history);
}

static void fail_scenario(scenario *run, const engine *target, const char *what,
                          const char *problem) {
    run->failed = true;
    FAIL("%s (%d threads): %s", target->config.backend, target->config.threads, problem);
    print_heading(run, what);
    print_replay_command(run);
}

static void print_elements(nextok_array array, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count && i < first + SHOWN_ELEMENTS; i++) {
        if (is_real(array)) {
            printf(" %.9g", get_real(array, i));
        } else {
            printf(" %" PRId64, get_integer(array, i));
        }
    }
    printf(count > SHOWN_ELEMENTS ? " ...\n" : "\n");
}

/* Prints array[row], or all of an array that has no such entry. */
static void print_row(nextok_array array, int64_t row) {
    nextok_array part = array.ndim > 0 && row < array.shape[0] ? slice(array, row) : array;
    print_elements(part, 0, element_count(part));
}

static void print_layout(const call *request, int which) {
    static const char *const types[] = {"",    "f32", "f16", "bf16", "f64",
                                        "i32", "i64", "u32", "u64",  "bool"};
    nextok_array array = request->arrays[which];
    printf("  %s %s[", argument_names[which], types[array.dtype]);
    for (int64_t axis = 0; axis < array.ndim; axis++) {
        printf("%s%" PRId64 " by %" PRId64, axis > 0 ? ", " : "", array.shape[axis],
               array.strides[axis]);
    }
    printf("] at +%d%s:", (int)((uintptr_t)array.data % 256),
           request->stays_on_host[which] ? " (host)" : "");
}

static void print_kinds(const trial *test, int64_t row, int64_t logits_row) {
    const nextok_array *arrays = test->call.arrays;
    int64_t width = arrays[LOGITS].shape[arrays[LOGITS].ndim - 1];
    int64_t mask_row = row;
    if (present(arrays[MASK_ROWS])) {
        int64_t sharing =
            element_count(arrays[MASK_ROWS]) == arrays[LOGITS].shape[0] && arrays[LOGITS].ndim == 3
                ? arrays[LOGITS].shape[1]
                : 1;
        mask_row = get_integer(arrays[MASK_ROWS], row / sharing);
    }
    bool has_logits = logits_row >= 0 && logits_row < element_count(arrays[LOGITS]) / width;
    bool has_mask = mask_row >= 0 && mask_row < arrays[MASK].shape[0];
    printf("  logits row %" PRId64 ": %s; mask: %s\n", logits_row,
           has_logits ? test->row_kinds[logits_row] : "none",
           has_mask ? test->mask_kinds[mask_row] : "none");
}

/* The kinds of all the rows of logits behind one entry of the outputs' first axis. */
static void print_row_kinds(const trial *test, int64_t entry) {
    const nextok_array *arrays = test->call.arrays;
    int64_t count = arrays[LOGITS].ndim == 3 ? arrays[LOGITS].shape[1] : 1;
    if (test->call.operation == SAMPLER_VERIFY) {
        count = arrays[TOKENS].shape[1];
    }
    int64_t first = entry * count;
    if (present(arrays[ENDS])) {
        int64_t first_draft = entry > 0 ? get_integer(arrays[ENDS], entry - 1) : 0;
        first = first_draft + entry;
        count = get_integer(arrays[ENDS], entry) - first_draft + 1;
        printf("  drafts:");
        print_elements(arrays[GIVEN], first_draft, count - 1);
    }
    for (int64_t row = first; row < first + count; row++) {
        print_kinds(test, row,
                    present(arrays[LOGITS_ROWS]) ? get_integer(arrays[LOGITS_ROWS], row) : row);
    }
}

static void print_slot(scenario *run, const trial *test, int64_t row) {
    nextok_request *history = NULL;
    nextok_array slots = test->call.arrays[SLOTS];
    if (present(slots) && nextok_sampler_history(run->engines[0].sampler, get_integer(slots, row),
                                                 &history, NULL) == NEXTOK_OK) {
        print_request("the reference after the call", history);
        nextok_history_free(history);
    }
}

static void print_inputs(scenario *run, const trial *test, int64_t row) {
    const call *request = &test->call;
    printf("  logprobs_mode %" PRId64 ", stage %d, in place %d, spread_seed %d, "
           "from_probabilities %d\n",
           request->logprobs_mode, (int)request->stage, request->in_place, request->spread_seed,
           request->from_probabilities);
    for (int i = 0; i < FIRST_OUTPUT; i++) {
        if (present(request->arrays[i])) {
            print_layout(request, i);
            if (i < FIRST_SMALL_INPUT) {
                printf("\n"); /* the row's kind says more than its first elements */
            } else {
                print_row(request->arrays[i], row);
            }
        }
    }
    if (present(request->arrays[LOGITS])) {
        print_row_kinds(test, row);
    }
    print_slot(run, test, row);
}

static void print_outputs(const call *expected, int64_t expected_row, const call *actual,
                          int64_t actual_row) {
    for (int i = FIRST_OUTPUT; i < ARGUMENT_COUNT; i++) {
        if (present(expected->arrays[i])) {
            print_layout(actual, i);
            printf("\n    expected");
            print_row(expected->arrays[i], expected_row);
            printf("    actual  ");
            print_row(actual->arrays[i], actual_row);
        }
    }
}

static void report_difference(scenario *run, const trial *test, const call *expected,
                              const call *actual, difference found) {
    nextok_array wanted = expected->arrays[found.output];
    if (found.index < 0) {
        print_layout(actual, (int)found.output);
        printf(" memory between its elements differs\n");
        return;
    }
    int64_t row_length = element_count(wanted) / wanted.shape[0];
    int64_t row = found.index / row_length;
    printf("  %s differs in row %" PRId64 ", from element %" PRId64 ":\n    expected",
           argument_names[found.output], row, found.index % row_length);
    print_elements(wanted, found.index, (row + 1) * row_length - found.index);
    printf("    actual  ");
    print_elements(actual->arrays[found.output], found.index, (row + 1) * row_length - found.index);
    print_inputs(run, test, row);
    print_outputs(expected, row, actual, row);
}

void expect_success(scenario *run, const engine *target, const char *what, nextok_error error) {
    if (error != NEXTOK_OK) {
        fail_scenario(run, target, what, nextok_last_error());
    }
}

void compare_slot(scenario *run, int64_t slot, const char *after) {
    for (int e = 1; e < run->engine_count && !run->failed; e++) {
        if (!slots_agree(&run->engines[0], &run->engines[e], slot)) {
            fail_scenario(run, &run->engines[e], after, "the slot's history differs");
        }
    }
}

/* ---- A few rows again, in another batch ----------------------------------------------------- */

/* Some of a call's rows, in another order and alignment, with another n and without appending. */
typedef struct excerpt {
    call call;
    int64_t count; /* 0 if there is none */
    int64_t rows[MOST_REPLAYED_ROWS];
} excerpt;

static nextok_array gather(scenario *run, nextok_array array, const excerpt *part) {
    if (!present(array) || array.ndim == 0) {
        return array;
    }
    shape size = {array.ndim, {part->count, array.shape[1]}};
    nextok_array gathered = random_array(run, (nextok_dtype)array.dtype, size);
    for (int64_t i = 0; i < part->count; i++) {
        copy_into(&run->memory, slice(gathered, i), slice(array, part->rows[i]));
    }
    return gathered;
}

static excerpt choose_excerpt(scenario *run, const trial *test) {
    static const bool never = false;
    rng *random = &run->source.random;
    excerpt part = {.call = test->call};
    nextok_array *arrays = part.call.arrays;
    if (!present(arrays[LOGPROB]) || !present(arrays[STATUS]) || arrays[LOGPROB].ndim != 1 ||
        part.call.spread_seed) {
        return part;
    }
    part.count = random_between(random, 1, MOST_REPLAYED_ROWS);
    for (int64_t i = 0; i < part.count; i++) {
        part.rows[i] = random_below(random, test->rows);
    }
    for (int i = 0; i < ARGUMENT_COUNT; i++) {
        bool indexed = (i == LOGITS && present(arrays[LOGITS_ROWS])) ||
                       (i == MASK && present(arrays[MASK_ROWS]));
        arrays[i] = indexed ? arrays[i] : gather(run, arrays[i], &part);
    }
    arrays[TOP_TOKENS] = arrays[TOP_LOGPROBS] = absent;
    if (!one_in(random, 3)) {
        add_top_logprobs(run, &part.call, (shape){1, {part.count}});
    }
    if (part.call.operation == SAMPLER_SAMPLE) {
        arrays[APPEND] = nextok_scalar(&never, NEXTOK_BOOL);
    }
    return part;
}

/* Whether two rows have the same bits, as far as both go. */
static bool rows_match(nextok_array left, int64_t left_row, nextok_array right, int64_t right_row) {
    if (!present(left) || !present(right)) {
        return true;
    }
    left = slice(left, left_row);
    right = slice(right, right_row);
    for (int64_t i = 0; i < element_count(left) && i < element_count(right); i++) {
        if (is_real(left) ? memcmp(element(left, i), element(right, i), element_size(left)) != 0
                          : get_integer(left, i) != get_integer(right, i)) {
            return false;
        }
    }
    return true;
}

static void compare_excerpt(scenario *run, const trial *test, const engine *target,
                            const call *whole, const excerpt *part) {
    for (int64_t i = 0; i < part->count; i++) {
        int64_t row = part->rows[i];
        if (get_integer(whole->arrays[STATUS], row) & NEXTOK_STATUS_BAD_SLOT) {
            continue; /* a repeated slot is only bad where a row appends */
        }
        for (int output = FIRST_OUTPUT; output < ARGUMENT_COUNT; output++) {
            if (!rows_match(whole->arrays[output], row, part->call.arrays[output], i)) {
                fail_scenario(run, target, operation_names[whole->operation],
                              "a row's bits depend on the batch or on n");
                printf("  %s of row %" PRId64 " changes as row %" PRId64 " of %" PRId64 "\n",
                       argument_names[output], row, i, part->count);
                print_inputs(run, test, row);
                print_outputs(whole, row, &part->call, i);
                return;
            }
        }
    }
}

/* ---- A call --------------------------------------------------------------------------------- */

/* Returns whether the upper halves of the AVX registers were clear, and clears them. While they are
 * in use, the caller's SSE code runs several times slower on some CPUs. */
static bool clear_upper_halves(void) {
    uint64_t halves[16][2] = {{0}};
    static const uint64_t zeros[16][2];
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx")) {
        __asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                         "vextractf128 $1, %%ymm\\n, 16 * \\n(%0)\n"
                         ".endr\n"
                         "vzeroupper"
                         :
                         : "r"(halves)
                         : "memory");
    }
#endif
    return memcmp(halves, zeros, sizeof zeros) == 0;
}

static bool try_call(scenario *run, engine *target, const call *request, call *result) {
    const char *name = operation_names[request->operation];
    if (run->options->verbose) {
        printf("%s: ", target->config.backend);
        print_heading(run, name);
        (void)fflush(stdout);
    }
    call placed = place_call(target, request);
    clear_upper_halves();
    nextok_error error = invoke(target, &placed);
    CHECK(clear_upper_halves() || target->config.device != NEXTOK_CPU,
          "%s on %s left the upper halves in use", name, target->config.backend);
    expect_success(run, target, name, error);
    *result = fetch_outputs(target, &placed);
    return error == NEXTOK_OK;
}

static void compare_engine(scenario *run, const trial *test, const call *results, int e) {
    const engine *target = &run->engines[e];
    bool twin = strcmp(target->config.backend, target[-1].config.backend) == 0;
    const call *expected = &results[twin ? e - 1 : 0];
    difference found = {0};
    if (!outputs_agree(expected, &results[e], twin ? 0 : LOGPROB_TOLERANCE, &found)) {
        fail_scenario(run, target, operation_names[test->call.operation],
                      twin ? "differs from one thread" : "differs from the reference");
        report_difference(run, test, expected, &results[e], found);
    }
}

void compare_trial(scenario *run, const trial *test) {
    call results[2 * MAX_BACKENDS];
    const excerpt chosen = choose_excerpt(run, test);
    for (int e = 0; e < run->engine_count; e++) {
        engine *target = &run->engines[e];
        excerpt part = chosen;
        if (e == 0 && run->source.vocab > 40000) {
            part.count = 0; /* the reference is slow */
        }
        if ((part.count > 0 && !try_call(run, target, &chosen.call, &part.call)) ||
            !try_call(run, target, &test->call, &results[e])) {
            return;
        }
        flockfile(stdout); /* keeps a report in one piece */
        if (e > 0) {
            compare_engine(run, test, results, e);
        }
        compare_excerpt(run, test, target, &results[e], &part);
        funlockfile(stdout);
    }
}
