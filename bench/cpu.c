/* The CPU's clock and read floor. */
#include "bench.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LANES = 64, MAX_ROUNDS = 16, MIN_PASSES = 3 };

double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* The maximum of a row's 32-bit words as integers. It costs what a maximum of any float type does,
 * and compilers vectorise it, into four or more accumulators, without fast-math. */
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static int32_t
row_maximum(const char *row, size_t bytes) {
    int32_t lanes[LANES] = {0};
    for (size_t at = 0; at + sizeof lanes <= bytes; at += sizeof lanes) {
        for (size_t lane = 0; lane < LANES; lane++) {
            int32_t word;
            memcpy(&word, row + at + lane * sizeof word, sizeof word);
            lanes[lane] = word > lanes[lane] ? word : lanes[lane];
        }
    }
    int32_t maximum = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        maximum = lanes[lane] > maximum ? lanes[lane] : maximum;
    }
    return maximum;
}

typedef struct floor_run {
    const stage *stage;
    atomic_int next_row, sink;
    pthread_barrier_t barrier;
} floor_run;

static void read_rows(floor_run *run) {
    const stage *s = run->stage;
    for (int row = run->next_row++; row < s->steps * s->rows; row = run->next_row++) {
        run->sink = row_maximum(s->logits + row * s->row_bytes, s->row_bytes);
    }
}

static void *help_read_rows(void *argument) {
    floor_run *run = argument;
    pthread_barrier_wait(&run->barrier); /* all have been created */
    pthread_barrier_wait(&run->barrier); /* the clock runs */
    read_rows(run);
    pthread_barrier_wait(&run->barrier);
    return NULL;
}

static double time_floor(const stage *s) {
    floor_run run = {.stage = s};
    int helpers = (s->config.threads < s->rows ? s->config.threads : s->rows) - 1;
    pthread_t *threads = bench_alloc(helpers * sizeof *threads);
    pthread_barrier_init(&run.barrier, NULL, helpers + 1);
    for (int i = 0; i < helpers; i++) {
        if (pthread_create(&threads[i], NULL, help_read_rows, &run)) {
            bench_fail("--threads", "cannot start so many");
        }
    }
    pthread_barrier_wait(&run.barrier);
    double start = now_us();
    if (helpers) {
        pthread_barrier_wait(&run.barrier);
    }
    read_rows(&run);
    if (helpers) {
        pthread_barrier_wait(&run.barrier);
    }
    double elapsed = now_us() - start;
    for (int i = 0; i < helpers; i++) {
        pthread_join(threads[i], NULL);
    }
    pthread_barrier_destroy(&run.barrier);
    free(threads);
    return elapsed;
}

static double time_steps(stage *s) {
    double start = now_us();
    for (int step = 0; step < s->steps; step++) {
        stage_step(s, step);
    }
    return now_us() - start;
}

/* A round is one lap of the buffers with its own seeds, so a pass over all rounds meets the slow
 * paths as often as real use does. Every pass repeats the same work, so a round's fastest pass is
 * the one that other programs disturbed least. The floor is treated alike, in between. */
static timing cpu_time(stage *s, double seconds) {
    double deadline = now_us() + seconds * 1e6;
    stage_restart(s, 0);
    time_steps(s); /* warms the caches */
    stage_restart(s, 0);
    int rounds = (int)fmax(1, fmin(MAX_ROUNDS, seconds * 1e6 / MIN_PASSES / time_steps(s)));
    timing best[MAX_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        best[round] = (timing){INFINITY, INFINITY};
    }
    for (int pass = 0; pass < MIN_PASSES || now_us() < deadline; pass++) {
        for (int round = 0; round < rounds; round++) {
            stage_restart(s, round);
            best[round].floor = fmin(best[round].floor, time_floor(s));
            best[round].nextok = fmin(best[round].nextok, time_steps(s));
        }
    }
    timing mean = {0, 0};
    for (int round = 0; round < rounds; round++) {
        mean.nextok += best[round].nextok / (rounds * s->steps);
        mean.floor += best[round].floor / (rounds * s->steps);
    }
    return mean;
}

static const char *cpu_open(void) {
    static char name[128] = "CPU";
    FILE *file = fopen("/proc/cpuinfo", "r");
    if (!file) {
        return name;
    }
    char line[256];
    while (fgets(line, sizeof line, file) && sscanf(line, "model name : %127[^\n\"]", name) != 1) {
    }
    (void)fclose(file);
    return name;
}

static void cpu_copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

static void *cpu_stream(void) {
    return NULL;
}

static void cpu_forget(stage *s) {
    (void)s;
}

const platform CPU_PLATFORM = {NEXTOK_CPU, cpu_open,   bench_alloc, free,
                               cpu_copy,   cpu_stream, cpu_time,    cpu_forget};
