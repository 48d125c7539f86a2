/* Holds every back end to the reference. A scenario is a seeded sequence of public calls, made on
 * one sampler for each back end; its number and the run's seed determine all of it. */
#ifndef TESTS_PARITY_H
#define TESTS_PARITY_H

#include "call.h"
#include "harness.h"
#include "workload.h"

typedef struct options {
    int64_t rows; /* scenarios start until this many rows have been compared */
    int64_t seed;
    int64_t scenario; /* the one to replay, or -1 */
    int64_t max_vocab;
    int64_t max_batch;
    int64_t max_calls;   /* in one scenario */
    int64_t others;      /* percent of requests with docs/samplers.md's samplers; -1: it varies */
    int64_t common;      /* one in so many runs of scenarios is `common` */
    int64_t jobs;        /* scenarios that run at once */
    int64_t verbose;     /* print each call before it runs */
    const char *backend; /* NULL: all */
} options;

typedef struct scenario {
    const options *options;
    int64_t number;
    int64_t call_number;
    int64_t batch;
    int64_t slots; /* the samplers have one more, for foreseeing tokens on the reference */
    int64_t max_history;
    int64_t other_samplers; /* percent of requests */
    int64_t rows_compared;
    bool common; /* its requests and calls are such that CUDA launches its short kernel */
    bool failed;
    bool *running; /* for each slot */
    workload source;
    pool memory; /* released after each call */
    /* The reference is first. An engine that follows one of the same back end has other threads. */
    engine engines[2 * MAX_BACKENDS];
    int engine_count;
} scenario;

/* A call, with what a report needs to know about how it was made. */
typedef struct trial {
    call call;
    int64_t rows;
    const char **row_kinds;  /* for each row of logits */
    const char **mask_kinds; /* for each row of the mask */
} trial;

/* main.c */
void print_replay_command(const scenario *run);

/* compare.c */
void compare_trial(scenario *run, const trial *test);
void compare_slot(scenario *run, int64_t slot, const char *after);
/* Fails the scenario if a call that should be valid was refused. */
void expect_success(scenario *run, const engine *target, const char *what, nextok_error error);

/* inputs.c */
nextok_dtype random_index_type(scenario *run);
nextok_dtype random_real_type(scenario *run);
/* An array with a random misalignment and random gaps. */
nextok_array random_array(scenario *run, nextok_dtype dtype, shape size);
trial new_trial(scenario *run, operation kind, int64_t rows);
void add_logits(scenario *run, trial *test, shape rows);
void add_mask(scenario *run, trial *test, shape rows);
void add_slots(scenario *run, trial *test, int64_t count);
void add_positions(scenario *run, trial *test, shape rows);
void add_top_logprobs(scenario *run, call *request, shape rows);
void add_results(scenario *run, trial *test, shape rows);
trial sampler_trial(scenario *run, operation kind);
trial stateless_trial(scenario *run, operation kind);

/* drafts.c */
trial verify_trial(scenario *run);

/* slots.c */
void start_all_slots(scenario *run);
/* Restarts these slots with requests whose next draw turns on each of their last few tokens. */
void start_sensitive_requests(scenario *run, nextok_array slots);
void change_slots(scenario *run);

#endif
