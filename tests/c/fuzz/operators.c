/* The dense operators, which work in place on their first array. */
#include "fuzz.h"

#include <math.h>

enum { REPETITION, POOLED, COUNTS, BITMASK, OPERATOR_COUNT };
enum { TARGET, FIRST_TABLE, SECOND_TABLE, INDICES, FIRST_LIST, SECOND_LIST, OPERAND_COUNT };

typedef struct operator_call {
    int64_t kind;
    int64_t number; /* rows_per_request, or vocab_size + 1 */
    nextok_array operands[OPERAND_COUNT];
} operator_call;

static nextok_array filled(session *run, nextok_array array, int64_t limit) {
    for (int64_t i = 0; i < element_count(array); i++) {
        const int64_t value = random_below(&run->source.random, limit);
        if (is_real(array)) {
            set_real(array, i, (float)value / 2);
        } else {
            set_integer(array, i, value);
        }
    }
    return array;
}

static operator_call valid_call(session *run, int64_t rows) {
    pool *memory = &run->memory;
    const int64_t vocab = run->source.vocab;
    const int64_t kind = take_below(run, OPERATOR_COUNT);
    const nextok_dtype real = (nextok_dtype)(NEXTOK_F32 + take_below(run, 3));
    const nextok_dtype table = kind == REPETITION ? NEXTOK_BOOL : NEXTOK_I32;
    const nextok_dtype list = kind == COUNTS ? NEXTOK_I32 : NEXTOK_F32;
    operator_call example = {kind, 1, {{0}}};
    nextok_array *operands = example.operands;
    operands[TARGET] =
        filled(run, new_matrix(memory, kind == COUNTS ? table : real, rows, vocab), 3);
    for (int64_t row = 0; row < rows && kind != COUNTS; row++) {
        fill_logits(&run->source, slice(operands[TARGET], row), false);
    }
    operands[FIRST_TABLE] =
        filled(run, new_matrix(memory, table, rows, vocab), kind == BITMASK ? INT32_MAX : 3);
    operands[SECOND_TABLE] =
        filled(run, new_matrix(memory, kind == POOLED ? real : table, rows, vocab), 2);
    operands[INDICES] = filled(run, new_vector(memory, NEXTOK_I64, rows), rows);
    operands[FIRST_LIST] = filled(run, new_vector(memory, list, rows), 5);
    operands[SECOND_LIST] = filled(run, new_vector(memory, list, rows), 5);
    return example;
}

static nextok_error apply(const nextok_config *config, const operator_call *given) {
    const nextok_array *operands = given->operands;
    nextok_penalty_pool tables = nextok_default_penalty_pool();
    switch (given->kind) {
    case REPETITION:
        return nextok_apply_repetition_penalties(config, operands[TARGET], operands[FIRST_TABLE],
                                                 operands[SECOND_TABLE], operands[FIRST_LIST],
                                                 NULL);
    case POOLED:
        tables.counts = operands[FIRST_TABLE];
        tables.logit_bias = operands[SECOND_TABLE];
        tables.repetition = operands[FIRST_LIST];
        tables.frequency = tables.presence = operands[SECOND_LIST];
        return nextok_apply_penalties_logit_bias(config, operands[TARGET], operands[INDICES],
                                                 &tables, given->number, NULL);
    case COUNTS:
        return nextok_accumulate_counts(config, operands[TARGET], operands[INDICES],
                                        operands[FIRST_LIST], operands[SECOND_LIST], NULL);
    default:
        return nextok_apply_token_bitmask(config, operands[TARGET], operands[FIRST_TABLE],
                                          (int64_t)((uint64_t)given->number - 1), operands[INDICES],
                                          NULL);
    }
}

/* Which NaN comes out of arithmetic is the hardware's choice. */
static bool same_but_for_nans(session *run, nextok_array expected, nextok_array actual) {
    for (int64_t i = 0; is_real(expected) && i < element_count(expected); i++) {
        if (isnan(get_real(expected, i)) && isnan(get_real(actual, i))) {
            memcpy(element(actual, i), element(expected, i), element_size(actual));
        }
    }
    return same_bytes(&run->memory, expected, actual);
}

void fuzz_operator(session *run) {
    const int64_t rows = 1 + take_below(run, 3);
    operator_call request = valid_call(run, rows);
    for (int64_t i = take_below(run, 5); i > 0; i--) {
        nextok_array *operand = &request.operands[take_below(run, OPERAND_COUNT)];
        mutate_array(run, operand, rows);
    }
    request.number = take_below(run, 4) == 3 ? take_integer(run) : request.number;
    if (take_below(run, 16) == 15) {
        nextok_array *operand = &request.operands[1 + take_below(run, OPERAND_COUNT - 1)];
        spoil_descriptor(run, operand);
    }
    nextok_array expected = request.operands[TARGET]; /* if the call is refused */
    nextok_error expected_error = NEXTOK_OK;
    for (int e = 0; e < run->engine_count; e++) {
        const nextok_config *config = &run->engines[e].config;
        operator_call own = request;
        own.operands[TARGET] = copy_to(&run->memory, request.operands[TARGET], NEXTOK_CPU);
        const nextok_error error = apply(config, &own);
        expected_error = e == 0 ? error : expected_error;
        expected = e == 0 && error == NEXTOK_OK ? own.operands[TARGET] : expected;
        CHECK(error == expected_error && same_but_for_nans(run, expected, own.operands[TARGET]),
              "operator %d differs on %s, with error %d", (int)request.kind, config->backend,
              (int)error);
    }
}
