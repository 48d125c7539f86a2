/* What launch.c and the kernels that decide rows agree on. */
#ifndef NT_CUDA_PLAN_H
#define NT_CUDA_PLAN_H

#include "job/job.h"

#define NT_THREADS 512
#define NT_CTAS_PER_SM 2
#define NT_WORKERS (NT_THREADS - 32) /* all but the first warp */

/* A worker looks at bounds four at a time, which is also what one Philox call serves. */
#define NT_QUAD 4
#define NT_QUEUED_QUADS 3
#define NT_QUEUE_CAPACITY (NT_QUEUED_QUADS * NT_QUAD * NT_WORKERS)

/* The tokens that a warp streams at a time. */
#define NT_TILE (NT_BLOCK * NT_BLOCK)

/* Where the parts of the summary are in dynamic shared memory, in words. The bounds are at 0. If
 * they would not fit, each serves 2^shift blocks. */
typedef struct nt_summary_layout {
    int32_t shift;
    int32_t raw_bounds_at;
    int32_t tile_sums_at;
} nt_summary_layout;

/* A tile's sum of exp((logit - top) / temperature). */
typedef struct __attribute__((aligned(8))) nt_tile_sum {
    float top;
    float sum;
} nt_tile_sum;

/* What the host has worked out. A kernel's arguments are this and the job. */
typedef struct nt_launch_plan {
    nt_summary_layout layout;
    bool follows_short_kernel;
    bool streams_early;
    bool chains;   /* verify runs each request's rows at once */
    int32_t inner; /* the length of the second axis of the rows that clusters take, or 1 */
    /* Unless 0, the job's first so many hard rows have a launch of their own, with larger clusters.
     */
    int32_t hard_rows;
    bool takes_hard_rows; /* this is that launch */
} nt_launch_plan;

/* What the short kernel puts in the tokens for a row that it leaves to the step's kernel. */
#define NT_UNDECIDED INT32_MIN

typedef struct nt_row_kernel {
    const void *function;
    int32_t work_bytes; /* of dynamic shared memory, before the summary */
} nt_row_kernel;

#ifdef __cplusplus
extern "C" {
#endif

extern const nt_row_kernel nt_step_kernel, nt_short_kernel, nt_bare_short_kernel, nt_shard_kernel;

#ifdef __cplusplus
}
#endif

#endif
