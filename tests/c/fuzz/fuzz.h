/* A libFuzzer target. Its input is a sequence of calls, each a valid example with some arguments
 * replaced by arbitrary ones. Every CPU back end must answer each as the reference does, and a
 * refused call must change nothing. An array always owns the memory that it claims.
 *
 * Built with NEXTOK_SANITIZE=address,undefined,fuzzer-no-link, test_fuzz takes libFuzzer's options.
 * In any other build it replays the files that it is given, or else seeded random inputs. */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include "examples.h"
#include "harness.h"

#define MOST_SLOTS 4

typedef struct session {
    const uint8_t *bytes; /* what is left of the input */
    size_t byte_count;
    workload source; /* fills what the input is too short to spell out */
    pool memory;     /* released after each call */
    int64_t slots;
    engine engines[MAX_BACKENDS]; /* the reference is first */
    int engine_count;
} session;

/* target.c */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* arbitrary.c. Past the input's end every byte is 0, which makes the tamest choice. */
uint64_t take_bits(session *run, int bytes);
/* In [0, limit). */
int64_t take_below(session *run, int64_t limit);
#define TAKE_ONE_OF(run, array) ((array)[take_below(run, COUNT(array))])
int64_t take_integer(session *run);
float take_real(session *run);
/* Now and then a slot that does not exist. */
int64_t take_slot(session *run);
/* A vector of token ids, most of them valid and likely. */
nextok_array take_tokens(session *run, nextok_dtype dtype);
/* Changes an array's elements, type, shape or strides, or takes it away. */
void mutate_array(session *run, nextok_array *array, int64_t rows);
/* Makes a descriptor one that the library must refuse without following it. */
void spoil_descriptor(session *run, nextok_array *array);
void mutate_params(session *run, nextok_params *params);

/* operators.c */
void fuzz_operator(session *run);

#endif
