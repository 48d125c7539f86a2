#include "parity.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_JOBS 64
#define MAX_FAILED_SCENARIOS 5

static atomic_llong next_scenario;
static atomic_llong rows_compared;
static atomic_int failed_scenarios;

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t random_vocab(rng *random) {
    static const int64_t tiny[] = {1, 2, 3, 31, 32, 33, 63, 64, 65, 255, 257, 1024, 1025};
    static const int64_t medium[] = {4096, 8192, 16384, 16385, 18992, 32000, 32768, 32769};
    static const int64_t large[] = {49152, 50257, 65537, 128256, 151669, 151936, 151936, 262208};
    switch (random_below(random, 10)) {
    case 0:
        return PICK(random, tiny);
    case 1:
        return random_between(random, 1, 2000);
    case 2:
    case 3:
    case 4:
        return random_between(random, 2000, 9000);
    case 5:
        return random_between(random, 9000, 33000);
    case 6:
    case 7:
        return PICK(random, medium);
    default:
        return PICK(random, large);
    }
}

/* Chooses the sizes, and returns the number of calls. The reference sorts every row, so large
 * batches of large rows are rare and get few calls. */
static int64_t plan(scenario *run) {
    /* CUDA splits a row over a different number of CTAs for each of these. */
    static const int64_t batches[] = {1, 2, 5, 17, 33, 70, 140, 300};
    static const int64_t histories[] = {1, 4, 9, 64, 64, 700, 700, 5000, 40000};
    /* A sampler that has never met the other samplers may run other code. */
    static const int64_t other_shares[] = {0, 0, 10, 50, 50, 90, 90};
    const options *limits = run->options;
    rng random = {(uint64_t)limits->seed};
    random.state = random_bits(&random) + ((uint64_t)run->number << 32);
    run->batch = smaller(batches[run->number % COUNT(batches)], limits->max_batch);
    run->common = (run->number / COUNT(batches) + 1) % limits->common == 0 && run->batch < 140;
    int64_t vocab = random_vocab(&random);
    while (run->common && vocab < 8192) { /* which would have no cluster */
        vocab = random_vocab(&random);
    }
    while (vocab * run->batch > 6000000 && !one_in(&random, 10)) {
        vocab = random_vocab(&random);
    }
    if (run->number % 201 == 8 && run->batch <= 2) {
        vocab = NEXTOK_MAX_VOCAB;
    }
    if (vocab > limits->max_vocab) {
        vocab = random_between(&random, (limits->max_vocab + 1) / 2, limits->max_vocab);
    }
    run->source = new_workload(random_bits(&random), vocab);
    run->slots = run->batch + random_between(&random, 1, 4);
    run->max_history = PICK(&random, histories);
    int64_t others = PICK(&random, other_shares);
    run->other_samplers = run->common ? 0 : limits->others < 0 ? others : limits->others;
    int64_t calls = 3 + smaller(smaller(3000000 / vocab, 300) / run->batch, 40);
    return smaller(calls, limits->max_calls);
}

static void create_engines(scenario *run) {
    backend backends[MAX_BACKENDS];
    int count = list_backends(backends);
    rng *random = &run->source.random;
    const char *only = run->options->backend;
    int64_t fallback_token = one_in(random, 2) ? 0 : random_token(&run->source);
    int32_t other_threads = one_in(random, 3) ? (int32_t)random_between(random, 2, 7) : 0;
    for (int i = 0; i < count; i++) {
        if (i > 0 && only != NULL && strcmp(only, backends[i].name) != 0) {
            continue;
        }
        nextok_config config = config_for(backends[i], run->source.vocab, run->slots + 1);
        config.max_history = run->max_history;
        config.fallback_token = fallback_token;
        config.threads = i == 0 ? 0 : 1;
        run->engines[run->engine_count++] = engine_create(config);
        if (i > 0 && config.device == NEXTOK_CPU && other_threads > 0) {
            config.threads = other_threads;
            run->engines[run->engine_count++] = engine_create(config);
        }
    }
}

static trial random_trial(scenario *run) {
    if (run->common) {
        return sampler_trial(run, SAMPLER_SAMPLE);
    }
    switch (random_below(&run->source.random, 20)) {
    case 0:
        return sampler_trial(run, SAMPLER_PROCESS);
    case 1:
    case 2:
    case 8:
    case 9:
    case 10:
        return verify_trial(run);
    case 3:
    case 4:
    case 5:
        return stateless_trial(run, STATELESS_SAMPLE);
    case 6:
    case 11:
        return stateless_trial(run, STATELESS_SCORE);
    case 7:
        return stateless_trial(run, STATELESS_PROCESS);
    default:
        return sampler_trial(run, SAMPLER_SAMPLE);
    }
}

static void release_call_memory(scenario *run) {
    pool_release(&run->memory);
    for (int i = 0; i < run->engine_count; i++) {
        pool_release(&run->engines[i].memory);
    }
}

static void run_scenario(const options *chosen, int64_t number) {
    scenario run = {.options = chosen, .number = number};
    pool lasting = {0};
    int64_t calls = plan(&run);
    run.running = memset(pool_allocate(&lasting, (size_t)run.slots), 0, (size_t)run.slots);
    create_engines(&run);
    start_all_slots(&run);
    for (; run.call_number < calls && !run.failed; run.call_number++) {
        trial test = random_trial(&run);
        compare_trial(&run, &test);
        run.rows_compared += test.rows;
        while (!run.failed && !one_in(&run.source.random, 3)) {
            change_slots(&run);
        }
        release_call_memory(&run);
    }
    for (int64_t slot = 0; slot < run.slots && !run.failed; slot++) {
        compare_slot(&run, slot, "the last call");
    }
    pool_release(&run.memory);
    pool_release(&lasting);
    for (int i = 0; i < run.engine_count; i++) {
        engine_destroy(&run.engines[i]);
    }
    rows_compared += run.rows_compared;
    failed_scenarios += run.failed;
}

static void *run_scenarios(void *argument) {
    const options *chosen = argument;
    while (rows_compared < chosen->rows && failed_scenarios < MAX_FAILED_SCENARIOS) {
        run_scenario(chosen, next_scenario++);
    }
    return NULL;
}

void print_replay_command(const scenario *run) {
    printf("  replay with: --seed %" PRId64 " --scenario %" PRId64 " --max-vocab %" PRId64
           " --max-batch %" PRId64 " --others %" PRId64 " --common %" PRId64 "\n",
           run->options->seed, run->number, run->options->max_vocab, run->options->max_batch,
           run->other_samplers, run->options->common);
}

static bool parse_option(options *chosen, const char *name, const char *value) {
    const struct {
        const char *name;
        int64_t *value;
        int64_t least;
    } numbers[] = {{"--rows", &chosen->rows, 1},           {"--seed", &chosen->seed, 0},
                   {"--scenario", &chosen->scenario, 0},   {"--max-vocab", &chosen->max_vocab, 1},
                   {"--max-batch", &chosen->max_batch, 1}, {"--max-calls", &chosen->max_calls, 1},
                   {"--jobs", &chosen->jobs, 1},           {"--verbose", &chosen->verbose, 0},
                   {"--others", &chosen->others, 0},       {"--common", &chosen->common, 1}};
    for (int64_t i = 0; i < COUNT(numbers); i++) {
        if (strcmp(name, numbers[i].name) == 0) {
            char *end = NULL;
            *numbers[i].value = strtoll(value, &end, 10);
            return end != value && *end == '\0' && *numbers[i].value >= numbers[i].least;
        }
    }
    chosen->backend = value;
    return strcmp(name, "--backend") == 0;
}

/* Prints the back ends to be compared, and returns whether there is one. */
static bool announce_backends(const options *chosen) {
    backend backends[MAX_BACKENDS];
    int count = list_backends(backends);
    bool found = false;
    for (int i = 1; i < count; i++) {
        if (chosen->backend == NULL || strcmp(chosen->backend, backends[i].name) == 0) {
            printf("comparing %s with the reference\n", backends[i].name);
            found = true;
        }
    }
    (void)fflush(stdout);
    return CHECK(found, "no such back end runs here");
}

int main(int argc, char **argv) {
    options chosen = {.rows = 12000,
                      .seed = 1,
                      .scenario = -1,
                      .others = -1,
                      .common = 3,
                      .max_vocab = NEXTOK_MAX_VOCAB,
                      .max_batch = 300,
                      .max_calls = INT32_MAX,
                      .jobs = sysconf(_SC_NPROCESSORS_ONLN)};
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 == argc || !parse_option(&chosen, argv[i], argv[i + 1])) {
            printf("usage: %s [--rows N] [--seed S] [--backend NAME] [--scenario I] [--jobs N]\n"
                   "       [--max-vocab N] [--max-batch N] [--max-calls N] [--others PERCENT] "
                   "[--common N] [--verbose 1]\n",
                   argv[0]);
            return EXIT_FAILURE;
        }
    }
    note_missing_cuda();
    if (!announce_backends(&chosen)) {
        return finish();
    }
    if (chosen.scenario >= 0) {
        run_scenario(&chosen, chosen.scenario);
        next_scenario = 1;
    } else {
        pthread_t workers[MAX_JOBS];
        int64_t started = 0;
        while (started + 1 < smaller(chosen.jobs, MAX_JOBS) &&
               pthread_create(&workers[started], NULL, run_scenarios, &chosen) == 0) {
            started++;
        }
        run_scenarios(&chosen);
        while (started-- > 0) {
            pthread_join(workers[started], NULL);
        }
    }
    printf("compared %lld rows in %lld scenarios\n", (long long)rows_compared,
           (long long)next_scenario);
    return finish();
}
