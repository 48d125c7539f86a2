/* Turns a caller's arrays into a job's columns, and brings those in host memory to the device. */
#ifndef NT_API_BIND_H
#define NT_API_BIND_H

#include "api/check.h"
#include "runtime/platform.h"

/* The leading axes that an array must have. Two may also come flattened into one, and a single row
 * may come with none. */
typedef struct nt_axes {
    int64_t outer;
    int64_t inner; /* NT_ONE_AXIS if there is no second */
} nt_axes;

#define NT_ONE_AXIS (-1)

static inline nt_axes nt_one_axis(int64_t length) {
    return (nt_axes){length, NT_ONE_AXIS};
}

/* What kind of argument an array is. */
enum {
    NT_OPTIONAL = 1,
    NT_OUTPUT = 2,
    NT_VECTORS = 4,    /* a last, contiguous axis follows the leading ones */
    NT_HOST_TOO = 8,   /* small enough to be copied from the host */
    NT_BROADCAST = 16, /* one value may serve all rows, or all along the second axis */
    NT_SCALAR_TOO =
        32 /* one may serve all only if it has no axes, since a short array is likely a slip */
};

#define NT_VALUE_A_ROW (NT_HOST_TOO | NT_BROADCAST)

#define NT_MAX_HOST_ARRAYS 16

typedef struct nt_binder {
    const nt_runtime *runtime;
    void *stream;
    const char *rows_from; /* the argument that sets how many rows there are, or NULL */
    int32_t host_array_count;
    struct nt_host_array {
        const char *name;
        nt_column *column;
        int64_t outer, inner;
    } host_arrays[NT_MAX_HOST_ARRAYS];
} nt_binder;

static inline void nt_begin_binding(nt_binder *binder, const nt_runtime *runtime, void *stream) {
    binder->runtime = runtime;
    binder->stream = stream;
    binder->rows_from = NULL;
    binder->host_array_count = 0;
}

/* `column` is zeroed, and stays so for an optional array that is absent. A host scalar becomes a
 * value in the column. */
nextok_error nt_bind(nt_binder *binder, const char *name, const nextok_array *array, uint32_t types,
                     uint32_t kind, nt_axes axes, nt_column *column);

/* Refuses vectors that are narrower than `least` elements. */
nextok_error nt_check_width(const char *name, const nt_column *column, int64_t least,
                            const char *why);

/* Refuses an output that may share memory with an input. Views that interleave row by row pass. */
nextok_error nt_check_apart(const char *output_name, const nextok_array *output,
                            const char *input_name, const nextok_array *input);

/* Refuses a stream that is being captured. `what` says what cannot be captured, and what to do. */
nextok_error nt_check_not_capturing(const nt_runtime *runtime, void *stream, const char *what);

/* Copies the host arrays of a CUDA call into `staging`, and points their columns at the copies.
 * This comes last, since the staging must then be run or discarded. */
nextok_error nt_finish_binding(nt_binder *binder, nt_staging *staging);

#endif
