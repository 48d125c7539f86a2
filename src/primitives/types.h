/* What the primitives work in. A back end's `struct nt_work` holds these. */
#ifndef NT_PRIMITIVES_TYPES_H
#define NT_PRIMITIVES_TYPES_H

#include "base/band.h"
#include "job/output.h"

/* A short run of the ranking, in order. Each group has its own copy. */
typedef struct nt_list {
    nt_key keys[NT_LIST_CAPACITY];
    uint64_t before[NT_LIST_CAPACITY]; /* the measure of the entries before, once weighed */
} nt_list;

typedef struct nt_kept {
    nt_window window;
    nt_key first; /* 0 until something has needed it, and if the window is empty */
    nt_view view;
    int32_t listed; /* unless 0, the window is exactly this many entries at the list's start */
} nt_kept;

/* One try at a row: what is kept, and the token chosen from it, or 0 if there is none. */
typedef struct nt_choice {
    nt_kept kept;
    nt_key chosen;
    uint32_t found; /* the NAN and INF flags, if a token is chosen */
} nt_choice;

#define NT_BUCKET_BITS 10
#define NT_BUCKETS (1 << NT_BUCKET_BITS)

typedef struct nt_histogram {
    uint64_t measures[NT_BUCKETS]; /* not filled for a count */
    uint32_t counts[NT_BUCKETS];
    uint64_t before_chosen;
    int32_t chosen;
} nt_histogram;

/* How a histogram puts a window's tokens into buckets: by their keys from `start` down, or by their
 * reaches from `start` up. Shorter reaches count as `start`. */
typedef struct nt_binning {
    nt_window hole; /* its tokens are left out */
    uint64_t start;
    nt_centre centre;
    int32_t shift; /* a bucket takes 2^shift keys or reaches */
    bool by_reach;
} nt_binning;

NT_INLINE int32_t nt_bucket_shift(uint64_t span) {
    return NT_MAX(nt_bit_width(span) - NT_BUCKET_BITS, 0);
}

NT_INLINE nt_binning nt_binning_by_key(nt_window window) {
    const nt_binning binning = {{window.high + 1, window.high},
                                window.high,
                                {0.0, 0.0F, 0},
                                nt_bucket_shift(window.high - window.low),
                                false};
    return binning;
}

NT_INLINE uint32_t nt_bucket_of_key(const nt_binning *binning, nt_key key) {
    return (uint32_t)((binning->start - key) >> binning->shift);
}

NT_INLINE uint32_t nt_bucket_of_value(const nt_binning *binning, float value) {
    const uint32_t start = (uint32_t)binning->start;
    const uint32_t reach = nt_reach_of(binning->centre, value);
    return (NT_MAX(reach, start) - start) >> binning->shift;
}

/* What the step will ask for later, and may be cheaper to get while the row streams by. */
typedef enum nt_wish {
    NT_WISH_NOTHING,
    NT_WISH_MASS, /* nt_estimate_mass */
    NT_WISH_RAW   /* nt_raw_softmax */
} nt_wish;

typedef struct nt_range {
    uint64_t low, high;
} nt_range;

#endif
