/* A thread block's shared memory for one row, and how its two kinds of warp hand work to each
 * other.
 *
 * The first warp is the *group* of base/group.h: it runs the step's logic, which is long but
 * narrow. The others are *workers*, which run one wide task at a time for it. Were every warp to
 * run the logic, repeating it would cost as much as reading the row, and its state would crowd the
 * tasks' registers.
 *
 * A row is dealt out to the cluster's blocks in tiles of 32 token blocks, in turn, so that the low
 * ids, which real models favour, are spread. Each numbers its own from 0; those numbers are
 * `local`. */
#ifndef NT_CUDA_WORK_CUH
#define NT_CUDA_WORK_CUH

#include "backends/cuda/chunk.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/plan.h"
#include "primitives/types.h"
#include "state/repeats.h"

#define NT_WORKER_WARPS (NT_WORKERS / NT_WARP)

/* Bounds are folded into bins for a guess: few if it is for up to half that many tokens. */
#define NT_FEW_BINS 256
#define NT_MAX_BINS 2048

/* What a pass over the row reads. It is apart from the row, since it may start before that is set
 * up. */
typedef struct __attribute__((aligned(16))) nt_pass {
    const void *logits;
    const uint32_t *mask;
    const uint32_t *allowed;
    int32_t mask_words;
    int32_t vocab;
    nt_wish sums;
    float factor;   /* log2(e) / the sums' temperature */
    int32_t ranked; /* a token whose raw rank is counted along with the raw sums, or -1 */
    float ranked_logit;
} nt_pass;

/* What a warp finds in a pass. */
typedef struct __attribute__((aligned(16))) nt_streamed {
    nt_key top_block; /* by nt_block_key. It also tells whether any block holds a NaN or +inf */
    uint32_t before_ranked;
} nt_streamed;

typedef enum nt_task {
    /* nt_serve tells the fast path's tasks by their order. */
    NT_TASK_STREAM,
    NT_TASK_PLAIN_RACE, /* in a common view */
    NT_TASK_SHORTLIST,
    NT_TASK_WEIGH, /* a row without edits */
    NT_TASK_LEAVE,
    /* The rest are rare. */
    NT_TASK_ANY_RACE,
    NT_TASK_OPEN_BEST_BLOCKS,
    NT_TASK_RACE_LIST,
    NT_TASK_GUESS,
    NT_TASK_REPAIR,
    NT_TASK_RAISE,
    NT_TASK_SPREAD_HISTOGRAM,
    NT_TASK_MERGE_HISTOGRAMS,
    NT_TASK_WRITE,
    NT_TASK_SCAN_REPEATS,
    /* These scan the blocks that can reach the window. */
    NT_TASK_GATHER, /* as a task, it also shares and sorts what it finds */
    NT_TASK_SUM,
    NT_TASK_FIND_ENDS,
    NT_TASK_RACE_CONTENDERS,
    NT_TASK_HISTOGRAM
} nt_task;

/* How the warps' results of a task combine. */
NT_INLINE nt_rule nt_rule_of(nt_task task) {
    switch (task) {
    case NT_TASK_OPEN_BEST_BLOCKS:
        return NT_MAX_FIRST;
    case NT_TASK_RACE_LIST:
    case NT_TASK_RACE_CONTENDERS:
        return NT_BEST_ENTRANT;
    case NT_TASK_SUM:
    case NT_TASK_SCAN_REPEATS:
        return NT_ADD_FIRST;
    case NT_TASK_WEIGH:
        return NT_ADD_BOTH;
    case NT_TASK_FIND_ENDS:
    case NT_TASK_HISTOGRAM:
        return NT_MAX_BOTH;
    default:
        return NT_MAX_MOST;
    }
}

/* A task and its arguments. Each task reads only some. */
typedef struct __attribute__((aligned(16))) nt_orders {
    nt_task task;
    nt_view view;
    int32_t count;
    nt_draw draw;
    nt_window window;
    nt_measure measure;
    nt_key counted;        /* weighing also counts the tokens from this key up */
    uint32_t to_beat;      /* a ceiling, as nt_order gives it; 0 in a race's first round */
    uint32_t least_opened; /* the lowest ceiling that makes a block a contender */
    nt_range total;        /* of the mass that top-p cuts; 0 if that is the shortlist's own */
    nt_binning binning;
    nt_rendering rendering;
    int32_t output_dtype; /* NEXTOK_U32 for a mask */
    void *output;
} nt_orders;

/* What the short kernel's group and workers tell each other. */
typedef struct nt_short_draw {
    nt_record
        sums; /* for a logprob: the kept mass, and how many tokens rank before the chosen one */
    nt_key unedited_first;
    nt_key chosen;  /* 0 leaves the row undecided */
    float top;      /* the first token's value */
    bool listed;    /* a race of the list has been handed in, in place of `sums` and `chosen` */
    bool is_served; /* the request is one that this kernel can decide */
} nt_short_draw;

struct nt_work {
    nt_orders orders;
    nt_pass pass;
    nt_summary_layout layout;
    int32_t tiles;       /* the block's own */
    int32_t raw_view_at; /* the bounds that serve the raw view */
    bool streaming;      /* a pass that was started early has not been waited for */
    bool clean;          /* no value of the block's own needs nt_plain_value */
    uint32_t cancelled;  /* tells a pass to stop; accessed by atomics while one runs */
    uint32_t queued;
    uint32_t staged;
    uint32_t before_ranked; /* how many of the block's own tokens rank before the pass's */
    int32_t listed;         /* a task's result, where that is a count */
    nt_key top_block;       /* of the block's own, by nt_block_key, or NT_UNKNOWN_BLOCK */
    nt_key last_certain;    /* a shortlist's winner stands if it ranks no later than this */
    int32_t kept_listed;    /* how many of a shortlist the cuts keep, or 0 if that is not certain */
    nt_short_draw short_draw;
    nt_row row;
    nt_job job; /* a function that is called could read the argument only as global memory */
    nt_streamed streamed[NT_WORKER_WARPS];
    nt_record of_warps[NT_WORKER_WARPS];
    __attribute__((aligned(16))) nt_list list;
    nt_histogram histogram;
    nt_repeat_scan repeat_scan;
    /* Other blocks write `bins`, `shares` and `gathered`, but only after an exchange that follows
     * every use of what they share memory with. */
    union __attribute__((aligned(16))) {
        uint16_t queue[NT_QUEUE_CAPACITY];
        uint32_t bins[NT_MAX_BINS];
    };
    union {
        nt_histogram shares; /* of the cluster's histograms, for this block to add up */
        nt_key gathered[NT_LIST_CAPACITY];
    };
};

/* Dynamic shared memory, which has no limit of 48 kB, holds the work and then the summary. */
extern __shared__ __attribute__((aligned(16))) nt_work nt_shared_work[];

/* Bounds are kept as nt_order gives them. */
#define nt_summary ((uint32_t *)&nt_shared_work[1])

NT_INLINE const uint32_t *nt_bounds_of(const nt_work *work, nt_view view) {
    return nt_summary + (view == NT_VIEW_RAW ? work->raw_view_at : 0);
}

NT_INLINE nt_tile_sum *nt_tile_sums(const nt_work *work) {
    return (nt_tile_sum *)(nt_summary + work->layout.tile_sums_at);
}

NT_INLINE int32_t nt_local_blocks(const nt_work *work) {
    return work->tiles * NT_BLOCK;
}

NT_INLINE int32_t nt_summary_entries(const nt_work *work) {
    return (nt_local_blocks(work) + (1 << work->layout.shift) - 1) >> work->layout.shift;
}

NT_INLINE int32_t nt_global_block(int32_t local) {
    return ((local & -NT_BLOCK) * nt_cluster_size() + nt_cluster_rank() * NT_BLOCK) |
           (local & (NT_BLOCK - 1));
}

NT_INLINE void nt_raise_bound(const nt_work *work, int32_t token, float bound) {
    const int32_t tile = token / NT_TILE;
    if (token >= 0 && (tile & (nt_cluster_size() - 1)) == nt_cluster_rank()) {
        const int32_t local = (tile >> nt_cluster_log2()) * NT_BLOCK + token / NT_BLOCK % NT_BLOCK;
        atomicMax(&nt_summary[local >> work->layout.shift], nt_order(bound));
    }
}

/* The highest key that a token in the block of `token` can have under this bound. */
NT_INLINE nt_key nt_block_key(uint32_t bound, int32_t token) {
    return nt_order_key(bound, token & -NT_BLOCK);
}

/* Above every key. */
#define NT_UNKNOWN_BLOCK ((nt_key)1 << 63)

/* Nothing may be read from global memory before this. Once the wait is over it costs nothing. */
NT_INLINE void nt_await_earlier_kernel(void) {
#if NT_HAS_CLUSTERS
    cudaGridDependencySynchronize();
#endif
}

/* Lets the next kernel be set up, to wait likewise. */
NT_INLINE void nt_admit_next_kernel(void) {
#if NT_HAS_CLUSTERS
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/* A request's own view, or the raw one. Code that is given a view through this has no rarer kind
 * compiled in. */
NT_INLINE nt_view nt_common_view(nt_view view) {
    return view & (NT_VIEW_BANS | NT_VIEW_NO_STOPS | NT_VIEW_EDITS);
}

NT_INLINE bool nt_is_open_ended(nt_window window) {
    return window.high == nt_make_key(FLT_MAX, 0);
}

/* The group and the workers meet as a task is ordered, and again when it is done. */
NT_INLINE void nt_block_sync(void) {
    asm volatile("barrier.sync 0;" ::: "memory");
}

NT_INLINE void nt_workers_sync(void) {
    asm volatile("barrier.sync 1, %0;" : : "n"(NT_WORKERS) : "memory");
}

/* Leaves the warp's part of a task's result for the group. */
NT_INLINE void nt_hand_in_for_warp(nt_work *work, int32_t worker, nt_record of_warp) {
    if ((worker & (NT_WARP - 1)) == 0) {
        work->of_warps[worker >> 5] = of_warp;
    }
}

NT_INLINE void nt_hand_in(nt_work *work, int32_t worker, nt_record mine, nt_rule rule) {
    nt_hand_in_for_warp(work, worker, nt_warp_combine(mine, rule));
}

/* Makes a loop read shared memory anew in each turn. The compiler would keep all that it reads, and
 * all that follows from it, in registers that the loop needs. */
NT_INLINE void nt_hoist_nothing(void) {
    __syncwarp();
}

/* The thread's number among the workers. Each task reads it anew: otherwise the compiler would
 * hoist all of their set-up out of the loop, and keep it in registers that they need. */
NT_INLINE int32_t nt_worker(void) {
    return NT_SPECIAL("tid.x", NT_GROUP_SIZE, NT_THREADS - 1) - NT_GROUP_SIZE;
}

/* Deals 0 .. count - 1 out among the workers. `worker` is the thread's number among them. */
#define NT_WORKERS_FOR(index, worker, count)                                                       \
    NT_NO_UNROLL for (int32_t index = (worker); index < (count); index += NT_WORKERS)

#endif
