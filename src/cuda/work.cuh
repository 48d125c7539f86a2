/* A team's shared memory for one row, and how it opens the blocks that the summary points to.
 *
 * A row is dealt out to the crew's teams in tiles of 32 blocks, in turn, so that the low ids, which
 * real models favour, are spread. A team numbers its own blocks from 0; those are `local` here. */
#ifndef NT_CUDA_WORK_CUH
#define NT_CUDA_WORK_CUH

#include "cuda/chunk.cuh"
#include "cuda/combine.cuh"

#define NT_LIST_CAPACITY NT_TEAM_SIZE

#include "step/primitives.h"

#define NT_TILE (NT_BLOCK * NT_BLOCK)

/* A thread looks at bounds four at a time, which is also what one Philox call serves. */
#define NT_QUAD 4
#define NT_QUEUED_QUADS 3
#define NT_QUEUE_CAPACITY (NT_QUEUED_QUADS * NT_QUAD * NT_TEAM_SIZE)

#define NT_MAX_GROUPS 2048

/* Where the parts of a team's summary are in its dynamic shared memory, in words. The bounds are at
 * 0. If they would not fit, each serves 2^shift blocks. */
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

struct nt_work {
    nt_row row;
    nt_summary_layout layout;
    int32_t tiles;       /* the team's own */
    int32_t raw_view_at; /* the bounds that serve the raw view */
    nt_wish summed;      /* what the tile sums are for */
    uint32_t team_found; /* NAN and INF flags */
    bool clean;          /* no value that the team's summary saw needed nt_plain_value */
    uint32_t queued;
    uint32_t staged;
    uint32_t found_by[NT_MAX_CREW];
    uint32_t staged_by[NT_MAX_CREW];
    nt_exchange exchange;
    nt_list list;
    /* Other teams write `groups` and `gathered`, but only after a crew barrier that follows every
     * use of what they share memory with. */
    union {
        uint16_t queue[NT_QUEUE_CAPACITY];
        uint32_t groups[NT_MAX_GROUPS];
    };
    union {
        nt_histogram histogram;
        nt_key gathered[NT_LIST_CAPACITY];
    };
};

/* Bounds are kept as nt_order gives them. */
extern __shared__ __attribute__((aligned(16))) uint32_t nt_summary[];

NT_INLINE const uint32_t *nt_bounds_of(const nt_work *work, nt_view view) {
    return nt_summary + (view == NT_VIEW_RAW ? work->raw_view_at : 0);
}

NT_INLINE nt_tile_sum *nt_tile_sums(const nt_work *work) {
    return (nt_tile_sum *)(nt_summary + work->layout.tile_sums_at);
}

NT_INLINE int32_t nt_local_blocks(const nt_work *work) {
    return work->tiles * NT_BLOCK;
}

NT_INLINE int32_t nt_global_block(int32_t local) {
    return ((local & -NT_BLOCK) * nt_crew_teams() + nt_crew_team() * NT_BLOCK) |
           (local & (NT_BLOCK - 1));
}

/* The bounds of the four blocks from `local` on. */
NT_INLINE void nt_load_quad(const nt_work *work, const uint32_t *bounds, int32_t local,
                            uint32_t *quad) {
    const int32_t shift = work->layout.shift;
    const uint4 four = shift == 0
                           ? *(const uint4 *)&bounds[local]
                           : make_uint4(bounds[local >> shift], bounds[local >> shift],
                                        bounds[(local + 2) >> shift], bounds[(local + 2) >> shift]);
    quad[0] = four.x;
    quad[1] = four.y;
    quad[2] = four.z;
    quad[3] = four.w;
}

/* Whether a block with this bound can hold a token of the window. */
NT_INLINE bool nt_block_reaches(uint32_t bound, int32_t block, nt_window window) {
    const uint32_t low = (uint32_t)(window.low >> NT_TOKEN_BITS);
    return bound >= low + (block * NT_BLOCK > nt_key_token(window.low) ? 1U : 0U);
}

/* The first block of this thread's `index`-th quad in the round that starts at `base`. */
NT_INLINE int32_t nt_quad_in_round(int32_t base, int32_t index) {
    return base + (index * NT_TEAM_SIZE + nt_team_rank()) * NT_QUAD;
}

/* Queues the blocks that this thread has chosen, a bit for each in its quads of the round, and
 * returns how many the team has chosen. */
NT_INLINE int32_t nt_queue_blocks(nt_work *work, uint32_t chosen) {
    nt_team_sync();
    if (nt_team_leader()) {
        work->queued = 0;
    }
    nt_team_sync();
    uint32_t at = chosen ? atomicAdd(&work->queued, (uint32_t)__popc(chosen)) : 0;
    for (; chosen; chosen &= chosen - 1) {
        const int32_t bit = nt_lowest_bit(chosen);
        work->queue[at++] = (uint16_t)(nt_quad_in_round(0, bit / NT_QUAD) + bit % NT_QUAD);
    }
    nt_team_sync();
    return (int32_t)work->queued;
}

/* Queues the round's blocks that can reach the window. */
NT_OUTLINE int32_t nt_queue_window(nt_work *work, nt_view view, nt_window window, int32_t base) {
    const uint32_t *bounds = nt_bounds_of(work, view);
    uint32_t chosen = 0;
    NT_UNROLL
    for (int32_t index = 0; index < NT_QUEUED_QUADS; index++) {
        const int32_t local = nt_quad_in_round(base, index);
        if (local < nt_local_blocks(work)) {
            uint32_t quad[NT_QUAD];
            nt_load_quad(work, bounds, local, quad);
            NT_UNROLL
            for (int32_t i = 0; i < NT_QUAD; i++) {
                chosen |= (uint32_t)nt_block_reaches(quad[i], nt_global_block(local) + i, window)
                          << (index * NT_QUAD + i);
            }
        }
    }
    return nt_queue_blocks(work, chosen);
}

/* The first token of the queue's `index`-th chunk. Also starts to fetch the thread's next but one.
 */
NT_INLINE int32_t nt_queued_chunk(const nt_work *work, int32_t base, int32_t index,
                                  int32_t chunks) {
    const int32_t ahead = index + 2 * NT_TEAM_SIZE;
    if (ahead < chunks && ahead % NT_BLOCK_CHUNKS == 0) {
        const int32_t token =
            nt_global_block(base + work->queue[ahead / NT_BLOCK_CHUNKS]) * NT_BLOCK;
        nt_prefetch((const char *)work->row.logits +
                    NT_MIN(token, work->row.vocab - 1) * nt_element_size(work->row.dtype));
    }
    return nt_global_block(base + work->queue[(uint32_t)index / NT_BLOCK_CHUNKS]) * NT_BLOCK +
           (index & (NT_BLOCK_CHUNKS - 1)) * NT_CHUNK;
}

/* Runs the statement after it for each chunk that `queue_call` queues, with `first` as its first
 * token. The call is made once a round, and may use `base`. */
#define NT_FOR_EACH_QUEUED(first, work, queue_call)                                                \
    NT_NO_UNROLL for (int32_t base = 0; base < nt_local_blocks(work); base += NT_QUEUE_CAPACITY)   \
        NT_NO_UNROLL for (int32_t chunks = NT_BLOCK_CHUNKS * (queue_call), index = nt_team_rank(), \
                          first;                                                                   \
                          index < chunks &&                                                        \
                          (first = nt_queued_chunk(work, base, index, chunks), true);              \
                          index += NT_TEAM_SIZE)

#define NT_FOR_EACH_CHUNK(first, work, view, window)                                               \
    NT_FOR_EACH_QUEUED(first, work, nt_queue_window(work, view, window, base))

/* Registers cannot be indexed at run time, so this selects. */
NT_INLINE float nt_value_in(const float *values, int32_t i) {
    const float low = i & 2 ? (i & 1 ? values[3] : values[2]) : (i & 1 ? values[1] : values[0]);
    const float high = i & 2 ? (i & 1 ? values[7] : values[6]) : (i & 1 ? values[5] : values[4]);
    return i & 4 ? high : low;
}

NT_INLINE uint32_t nt_values_at_least(const float *values, float floor) {
    uint32_t bits = 0;
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        bits |= values[i] >= floor ? 1U << i : 0U;
    }
    return bits;
}

/* Which of a chunk's values have a key of at least `key`. */
NT_INLINE uint32_t nt_values_reaching(const float *values, int32_t first, nt_key key) {
    const int32_t last_tied = nt_key_token(key) - first;
    const bool all_tied = last_tied >= NT_CHUNK - 1;
    uint32_t bits =
        nt_values_at_least(values, nt_key_value(all_tied ? key : key + NEXTOK_MAX_VOCAB));
    if (!all_tied && last_tied >= 0) {
        bits |= nt_values_at_least(values, nt_key_value(key)) & ((2U << last_tied) - 1);
    }
    return bits;
}

/* Loads a chunk's values, and returns which are allowed. Those that cannot reach the window may be
 * left unedited. */
NT_INLINE uint32_t nt_load_chunk(const nt_work *work, nt_view view, nt_window window, int32_t first,
                                 float *values) {
    const nt_row *row = &work->row;
    const int32_t block = NT_MIN(first, row->vocab - 1) / NT_BLOCK; /* past the row all is -inf */
    const uint32_t allowed = nt_allowed_word(row, view, block) >> (first & (NT_BLOCK - 1));
    uint32_t touched = nt_touched_word(row, view, block) >> (first & (NT_BLOCK - 1));
    NT_WITH_DTYPE(row->dtype, nt_load_values, row->logits, row->vocab, first, values);
    if (!work->clean) {
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            values[i] = nt_plain_value(row, view, values[i]);
        }
    }
    touched &= allowed & 0xffU;
    if (touched) {
        touched &= nt_values_at_least(values, nt_lowest_to_edit(row, view, window));
    }
    for (; touched; touched &= touched - 1) {
        const int32_t lane = nt_lowest_bit(touched);
        const float value = nt_noted_value(row, view, first + lane, nt_value_in(values, lane));
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            values[i] = i == lane ? value : values[i];
        }
    }
    return allowed & 0xffU;
}

NT_INLINE bool nt_is_open_ended(nt_window window) {
    return window.high == nt_make_key(FLT_MAX, 0);
}

/* Loads a chunk, and returns which of its tokens are in the window. */
NT_INLINE uint32_t nt_open_chunk(const nt_work *work, nt_view view, nt_window window, int32_t first,
                                 float *values) {
    uint32_t inside = nt_load_chunk(work, view, window, first, values);
    inside &= nt_values_reaching(values, first, window.low);
    if (inside && !nt_is_open_ended(window)) {
        inside &= ~nt_values_reaching(values, first, window.high + 1);
    }
    return inside;
}

/* Takes the lowest bit off *bits, and returns that token's key. */
NT_INLINE nt_key nt_take_key(const float *values, int32_t first, uint32_t *bits) {
    const int32_t lane = nt_lowest_bit(*bits);
    *bits &= *bits - 1;
    return nt_make_key(nt_value_in(values, lane), first + lane);
}

/* A thread's two highest bounds or ceilings, as nt_order gives them, and whose the highest is. */
typedef struct nt_leaders {
    uint32_t best;
    uint32_t second;
    int32_t block;
} nt_leaders;

/* Of equal ones, the first noted stays the best. */
NT_INLINE void nt_note_leader(nt_leaders *leaders, uint32_t order, int32_t block) {
    leaders->second = max(leaders->second, min(leaders->best, order));
    leaders->block = order > leaders->best ? block : leaders->block;
    leaders->best = max(leaders->best, order);
}

/* Opens the warp's best block, a token a lane, and returns this lane's key or 0. *unopened becomes
 * the thread's highest order among its other blocks. */
NT_INLINE nt_key nt_open_leader(const nt_work *work, nt_view view, nt_window window,
                                nt_leaders leaders, uint32_t *unopened) {
    const uint32_t best = __reduce_max_sync(NT_ALL_LANES, leaders.best);
    const int32_t block =
        __reduce_min_sync(NT_ALL_LANES, leaders.best == best ? leaders.block : INT32_MAX);
    const int32_t token = block * NT_BLOCK + nt_lane();
    *unopened = leaders.block == block ? leaders.second : leaders.best;
    if (best <= nt_order(-INFINITY) || token >= work->row.vocab) {
        return 0;
    }
    const nt_key key = nt_make_key(nt_token_value(&work->row, view, token), token);
    return nt_in_window(window, key) ? key : 0;
}

NT_INLINE nt_record nt_crew_combine(nt_work *work, nt_record mine, nt_rule rule) {
    return nt_combine(&work->exchange, mine, rule, nt_crew_teams());
}

#endif
