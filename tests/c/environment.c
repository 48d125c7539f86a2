/* Results do not depend on the process around the library: its floating-point modes, its threads,
 * or a fork. Each test plays one script of calls and compares with a plain, one-thread run. */
#include "examples.h"
#include "harness.h"

#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define THREADS 3
#define MOST_TASKS 256

typedef struct script {
    int64_t vocab;
    int64_t rows;
    nextok_request *requests;
    call calls[OPERATION_COUNT];
} script;

/* A script's results, which live as long as the engine. */
typedef struct performance {
    const script *script;
    engine engine;
    call results[OPERATION_COUNT];
} performance;

static script many_rows; /* enough of them to meet every kind of row and parameter */
static script long_rows; /* enough work to be shared among threads */

static script write_script(pool *owner, int64_t vocab, int64_t rows) {
    static const nextok_dtype types[] = {NEXTOK_F32, NEXTOK_F32, NEXTOK_F16, NEXTOK_BF16};
    workload source = new_workload(1, vocab);
    script written = {.vocab = vocab, .rows = rows};
    written.requests = example_requests(&source, owner, rows);
    for (int kind = 0; kind < OPERATION_COUNT; kind++) {
        written.calls[kind] = example_call(&source, owner, kind, rows, types[kind % COUNT(types)]);
    }
    return written;
}

static nextok_config threaded(backend on, const script *played, int32_t threads) {
    nextok_config config = config_for(on, played->vocab, played->rows);
    config.max_history = 64;
    config.threads = threads;
    return config;
}

static void *play(void *argument) {
    performance *run = argument;
    engine_start(&run->engine, run->script->requests, run->script->rows);
    for (int kind = 0; kind < OPERATION_COUNT; kind++) {
        run->results[kind] = run_call(&run->engine, &run->script->calls[kind]);
    }
    return NULL;
}

static performance perform(const script *played, nextok_config config) {
    performance run = {.script = played, .engine = engine_create(config)};
    play(&run);
    return run;
}

static void check_same(performance *expected, performance *actual) {
    for (int kind = 0; kind < OPERATION_COUNT; kind++) {
        CHECK_OUTPUTS(&expected->results[kind], &actual->results[kind], 0);
    }
    check_slots(&expected->engine, &actual->engine);
}

/* ---- A caller's parallel-for ---------------------------------------------------------------- */

typedef struct task_thread {
    pthread_t thread;
    void (*task)(void *argument, int32_t index);
    void *argument;
    int32_t index;
    bool kept_its_modes;
} task_thread;

/* The rounding, flushing and trapping controls, without the sticky flags. */
static uint64_t read_modes(void) {
#if defined(__x86_64__)
    return _mm_getcsr() & ~(uint32_t)_MM_EXCEPT_MASK;
#elif defined(__aarch64__)
    uint64_t control = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return control;
#else
    return (uint64_t)fegetround();
#endif
}

static void *run_task(void *argument) {
    task_thread *worker = argument;
    uint64_t modes = read_modes();
    worker->task(worker->argument, worker->index);
    worker->kept_its_modes = read_modes() == modes;
    return NULL;
}

/* A thread for each task, which inherits the caller's modes. The context counts the tasks. */
static void all_at_once(void *context, int32_t count, void (*task)(void *, int32_t),
                        void *argument) {
    task_thread workers[MOST_TASKS];
    for (int32_t first = 0; first < count; first += MOST_TASKS) {
        int32_t started = 0;
        for (; started < MOST_TASKS && first + started < count; started++) {
            task_thread *worker = &workers[started];
            *worker = (task_thread){.task = task, .argument = argument, .index = first + started};
            CHECK_EQUAL(pthread_create(&worker->thread, NULL, run_task, worker), 0);
        }
        while (started-- > 0) {
            pthread_join(workers[started].thread, NULL);
            CHECK(workers[started].kept_its_modes, "a task changed its thread's modes");
        }
    }
    *(int64_t *)context += count;
}

/* Hangs if one task waits for another. */
static void last_to_first(void *context, int32_t count, void (*task)(void *, int32_t),
                          void *argument) {
    *(int64_t *)context += count;
    while (count-- > 0) {
        task(argument, count);
    }
}

static void a_callers_parallel_for_is_used(backend on) {
    const nextok_parallel_for schedules[] = {all_at_once, last_to_first};
    performance expected = perform(&long_rows, threaded(on, &long_rows, 1));
    for (int i = 0; i < COUNT(schedules); i++) {
        int64_t tasks = 0;
        nextok_config config = threaded(on, &long_rows, THREADS);
        config.parallel_for = schedules[i];
        config.parallel_for_context = &tasks;
        performance actual = perform(&long_rows, config);
        CHECK(tasks > 1, "parallel_for ran no tasks");
        check_same(&expected, &actual);
        engine_destroy(&actual.engine);
    }
    engine_destroy(&expected.engine);
}

/* ---- Floating-point modes ------------------------------------------------------------------- */

static void flush_denormals(void) {
#if defined(__x86_64__)
    const uint32_t denormals_are_zero = 0x40;
    _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | denormals_are_zero);
#elif defined(__aarch64__)
    const uint64_t flush_to_zero = 1 << 24;
    const uint64_t flush_halves_to_zero = 1 << 19;
    __asm__ volatile("msr fpcr, %0" : : "r"(read_modes() | flush_to_zero | flush_halves_to_zero));
#else
    printf("flush-to-zero skipped: this test cannot set it on this architecture\n");
#endif
}

/* FE_TONEAREST stands for flushing. */
static void check_under_mode(performance *expected, nextok_config config, int rounding) {
    fenv_t usual;
    fegetenv(&usual);
    fesetround(rounding);
    if (rounding == FE_TONEAREST) {
        flush_denormals();
    }
    uint64_t modes = read_modes();
    performance actual = perform(expected->script, config);
    bool restored = read_modes() == modes;
    fesetenv(&usual);
    int failures_before = failure_count();
    CHECK(restored, "the caller's modes were not restored");
    check_same(expected, &actual);
    if (failure_count() > failures_before) {
        printf("  under modes 0x%llx\n", (unsigned long long)modes);
    }
    engine_destroy(&actual.engine);
}

static void floating_point_modes_change_nothing(backend on) {
    static const int roundings[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};
    nextok_config config = threaded(on, &many_rows, 1);
    performance expected = perform(&many_rows, config);
    for (int i = 0; i < COUNT(roundings); i++) {
        check_under_mode(&expected, config, roundings[i]);
    }
    engine_destroy(&expected.engine);
}

static void workers_modes_change_nothing(backend on) {
    int64_t tasks = 0;
    performance expected = perform(&long_rows, threaded(on, &long_rows, 1));
    nextok_config config = threaded(on, &long_rows, THREADS);
    check_under_mode(&expected, config, FE_UPWARD);
    config.parallel_for = all_at_once;
    config.parallel_for_context = &tasks;
    check_under_mode(&expected, config, FE_DOWNWARD);
    engine_destroy(&expected.engine);
}

/* ---- Threads and processes ------------------------------------------------------------------ */

static void separate_samplers_run_on_separate_threads(backend on) {
    performance expected = perform(&long_rows, threaded(on, &long_rows, 1));
    performance runs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        runs[i] = (performance){.script = &long_rows,
                                .engine = engine_create(threaded(on, &long_rows, i + 1))};
    }
    for (int i = 0; i < THREADS; i++) {
        CHECK_EQUAL(pthread_create(&threads[i], NULL, play, &runs[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        check_same(&expected, &runs[i]);
        engine_destroy(&runs[i].engine);
    }
    engine_destroy(&expected.engine);
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    if (tasks != NULL) {
        for (struct dirent *entry = readdir(tasks); entry != NULL; entry = readdir(tasks)) {
            count += entry->d_name[0] != '.';
        }
        closedir(tasks);
    }
    return count;
}

/* The child uses a sampler that it inherited, and a new one. */
static void a_forked_child_can_use_threads(backend on) {
    nextok_config config = threaded(on, &long_rows, THREADS);
    performance expected = perform(&long_rows, config);
    performance inherited = perform(&long_rows, config);
    int failures_before = failure_count();
    pid_t child = fork();
    if (child == 0) {
        alarm(60); /* a hang becomes a failure */
        play(&inherited);
        check_same(&expected, &inherited);
        engine_destroy(&inherited.engine);
        performance fresh = perform(&long_rows, config);
        check_same(&expected, &fresh);
        CHECK(count_threads() != 1, "the child did all the work on one thread");
        _Exit(failure_count() > failures_before);
    }
    int status = -1;
    CHECK(child > 0 && waitpid(child, &status, 0) == child, "cannot fork");
    CHECK_EQUAL(status, 0);
    play(&inherited);
    check_same(&expected, &inherited);
    engine_destroy(&inherited.engine);
    engine_destroy(&expected.engine);
}

int main(void) {
    pool memory = {0};
    many_rows = write_script(&memory, 300, TESTS_EMULATED ? 100 : 300);
    long_rows = write_script(&memory, TESTS_EMULATED ? 100 : 2000, 100);
    note_missing_cuda();
    RUN_ON_CPU_BACKENDS(workers_modes_change_nothing); /* first, so that the pool inherits a mode */
    RUN_ON_BACKENDS(floating_point_modes_change_nothing);
    RUN_ON_CPU_BACKENDS(a_callers_parallel_for_is_used);
    RUN_ON_BACKENDS(separate_samplers_run_on_separate_threads);
#if defined(__SANITIZE_THREAD__) || TESTS_EMULATED
    printf("fork skipped: threads cannot start after one under this emulator or sanitizer\n");
    (void)a_forked_child_can_use_threads;
#else
    RUN_ON_CPU_BACKENDS(a_forked_child_can_use_threads);
#endif
    pool_release(&memory);
    return finish();
}
