/* A stage holds the buffers and the sampler for one shape of batch, and plays any case of that
 * shape. A platform owns the memory and the clock. */
#ifndef BENCH_BENCH_H
#define BENCH_BENCH_H

#include "workload.h"

typedef struct stage stage;

/* Microseconds a step. */
typedef struct timing {
    double nextok, floor;
} timing;

typedef struct platform {
    int32_t device;
    const char *(*open)(void); /* returns the hardware's name */
    void *(*alloc)(size_t bytes);
    void (*release)(void *memory);
    /* In any direction. It follows all earlier work, and has finished when it returns. */
    void (*copy)(void *to, const void *from, size_t bytes);
    void *(*stream)(void);
    timing (*time)(stage *s, double seconds);
    void (*forget)(stage *s); /* releases s->timer */
} platform;

extern const platform CPU_PLATFORM, GPU_PLATFORM;

typedef struct stage_config {
    const platform *platform;
    const char *backend;
    nextok_dtype dtype;
    int threads;
    bool warm; /* on the GPU, steps follow each other with nothing between them */
} stage_config;

struct stage {
    stage_config config;
    const bench_case *playing;
    int rows, vocab, max_history, slot_count;
    int buffers; /* batches of rows that the steps rotate over */
    int steps;   /* run between restarts */
    size_t row_bytes;
    nextok_sampler *sampler;
    void *timer; /* what the platform keeps between cases */

    /* On the device, with an entry for each row of each buffer. */
    char *logits;
    uint32_t *mask;
    int32_t *slots;
    float *draft_probs;
    /* On the device, with an entry for each row. */
    int32_t *mask_rows, *appends;
    int64_t *positions;
    uint32_t *kept_mask;
    /* On the device, with an entry for each row of each step. */
    int32_t *given; /* drafts, or tokens to score or to append */
    int32_t *tokens, *status, *rank, *accepted, *top_tokens;
    float *logprob, *top_logprobs;
};

/* Loads a case into *place, which is first replaced if it is NULL or has another shape. */
void stage_load(stage **place, const stage_config *config, const bench_case *c, int rows);
void stage_destroy(stage *s);

/* Starts every slot afresh, with the seeds of this round. */
void stage_restart(stage *s, int round);

/* The call that is timed. Steps run in order from 0 after a restart. */
void stage_step(stage *s, int step);

/* Whether the steps since the last restart gave valid results. */
bool stage_is_valid(stage *s);

/* The share of drafts that were accepted in the first step. */
double stage_acceptance(stage *s);

void require_ok(nextok_error error);
double now_us(void);

#endif
