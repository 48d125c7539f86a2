#include "arrays.h"

#include "harness.h"

#include <math.h>
#include <stdlib.h>

#define ALIGNMENT 256

typedef struct allocation {
    struct allocation *next;
    void *memory;
    int32_t device;
} allocation;

#ifdef NEXTOK_HAS_CUDA
void must_succeed_on_cuda(cudaError_t error, const char *text, const char *file, int line) {
    if (error != cudaSuccess) {
        fail(file, line, "%s: %s", text, cudaGetErrorString(error));
        _Exit(EXIT_FAILURE);
    }
}

/* Tests allocate thousands of arrays, and going to the driver for each would take most of a run. */
static void keep_freed_device_memory(void) {
    cudaMemPool_t memory = NULL;
    uint64_t threshold = UINT64_MAX;
    MUST_CUDA(cudaDeviceGetDefaultMemPool(&memory, 0));
    MUST_CUDA(cudaMemPoolSetAttribute(memory, cudaMemPoolAttrReleaseThreshold, &threshold));
}
#else
/* No back end lists a CUDA device. */
#define MUST_CUDA(call) abort()
#define keep_freed_device_memory() abort()
#endif

void *stream_create(int32_t device) {
    void *stream = NULL;
    if (device != NEXTOK_CPU) {
        MUST_CUDA(cudaStreamCreateWithFlags((cudaStream_t *)&stream, cudaStreamNonBlocking));
        keep_freed_device_memory();
    }
    return stream;
}

void stream_destroy(void *stream) {
    if (stream != NULL) {
        MUST_CUDA(cudaStreamSynchronize(stream));
        MUST_CUDA(cudaStreamDestroy(stream));
    }
}

static char *allocate_on(pool *owner, size_t bytes, int32_t device) {
    allocation *entry = malloc(sizeof *entry);
    void *memory = NULL;
    bytes += bytes == 0;
    if (device != NEXTOK_CPU) {
        MUST_CUDA(cudaMallocAsync(&memory, bytes, owner->stream));
    } else if (posix_memalign(&memory, ALIGNMENT, bytes) != 0) {
        memory = NULL;
    }
    if (entry == NULL || memory == NULL) {
        FAIL("cannot allocate %zu bytes", bytes);
        _Exit(EXIT_FAILURE);
    }
    *entry = (allocation){owner->allocations, memory, device};
    owner->allocations = entry;
    return memory;
}

void *pool_allocate(pool *owner, size_t bytes) {
    return memset(allocate_on(owner, bytes, NEXTOK_CPU), POISON, bytes);
}

void pool_release(pool *owner) {
    while (owner->allocations != NULL) {
        allocation *entry = owner->allocations;
        owner->allocations = entry->next;
        if (entry->device == NEXTOK_CPU) {
            free(entry->memory);
        } else {
            MUST_CUDA(cudaFreeAsync(entry->memory, owner->stream));
        }
        free(entry);
    }
}

/* ---- Shapes --------------------------------------------------------------------------------- */

shape with_axis(shape size, int64_t length) {
    size.sizes[size.ndim++] = length;
    return size;
}

int64_t shape_count(shape size) {
    return size.ndim == 1 ? size.sizes[0] : size.sizes[0] * size.sizes[1];
}

bool is_real(nextok_array array) {
    return array.dtype >= NEXTOK_F32 && array.dtype <= NEXTOK_F64;
}

size_t element_size(nextok_array array) {
    static const size_t sizes[] = {
        [NEXTOK_F32] = 4, [NEXTOK_F16] = 2, [NEXTOK_BF16] = 2, [NEXTOK_F64] = 8, [NEXTOK_I32] = 4,
        [NEXTOK_I64] = 8, [NEXTOK_U32] = 4, [NEXTOK_U64] = 8,  [NEXTOK_BOOL] = 1};
    return sizes[array.dtype];
}

int64_t element_count(nextok_array array) {
    int64_t count = present(array);
    for (int64_t axis = 0; axis < array.ndim; axis++) {
        count *= array.shape[axis];
    }
    return count;
}

size_t span_bytes(nextok_array array) {
    int64_t last = 0;
    for (int64_t axis = 0; axis < array.ndim; axis++) {
        last += (array.shape[axis] - 1) * llabs(array.strides[axis]);
    }
    return element_count(array) == 0 ? 0 : (size_t)(last + 1) * element_size(array);
}

static char *advance(nextok_array array, int64_t elements) {
    return (char *)array.data + elements * (int64_t)element_size(array);
}

static char *span_start(nextok_array array) {
    bool backwards = array.ndim > 0 && array.strides[0] < 0;
    return advance(array, backwards ? (array.shape[0] - 1) * array.strides[0] : 0);
}

nextok_array new_array(pool *owner, nextok_dtype dtype, shape size, layout spacing) {
    nextok_array array = nextok_scalar(NULL, dtype);
    int64_t stride = size.ndim == 1 ? 1 + spacing.gap : 1;
    array.ndim = size.ndim;
    for (int64_t axis = size.ndim; axis-- > 0;) {
        array.shape[axis] = size.sizes[axis];
        array.strides[axis] = stride;
        stride = stride * size.sizes[axis] + spacing.gap;
    }
    size_t lead = (size_t)spacing.offset * element_size(array);
    array.data = (char *)pool_allocate(owner, lead + span_bytes(array)) + lead;
    return array;
}

nextok_array new_vector(pool *owner, nextok_dtype dtype, int64_t length) {
    return new_array(owner, dtype, (shape){1, {length}}, (layout){0, 0});
}

nextok_array new_matrix(pool *owner, nextok_dtype dtype, int64_t rows, int64_t columns) {
    return new_array(owner, dtype, (shape){2, {rows, columns}}, (layout){0, 0});
}

nextok_array slice(nextok_array array, int64_t index) {
    nextok_array part = array;
    part.data = advance(array, index * array.strides[0]);
    part.ndim--;
    for (int axis = 0; axis < 3; axis++) {
        part.shape[axis] = axis < part.ndim ? array.shape[axis + 1] : 0;
        part.strides[axis] = axis < part.ndim ? array.strides[axis + 1] : 0;
    }
    return part;
}

nextok_array reversed(nextok_array array) {
    array.data = slice(array, array.shape[0] - 1).data;
    array.strides[0] = -array.strides[0];
    return array;
}

nextok_array row_of(nextok_array array, int64_t index) {
    if (array.ndim == 3) {
        return slice(slice(array, index / array.shape[1]), index % array.shape[1]);
    }
    return array.ndim == 2 ? slice(array, index) : array;
}

/* ---- Elements ------------------------------------------------------------------------------- */

void *element(nextok_array array, int64_t index) {
    int64_t offset = 0;
    for (int64_t axis = array.ndim - 1; axis > 0; axis--) {
        offset += index % array.shape[axis] * array.strides[axis];
        index /= array.shape[axis];
    }
    return advance(array, offset + index * array.strides[0]);
}

int64_t get_integer(nextok_array array, int64_t index) {
    const void *address = element(array, index);
    switch (element_size(array)) {
    case 1:
        return *(const uint8_t *)address;
    case 4:
        return *(const int32_t *)address;
    default:
        return *(const int64_t *)address;
    }
}

void set_integer(nextok_array array, int64_t index, int64_t value) {
    void *address = element(array, index);
    switch (element_size(array)) {
    case 1:
        *(uint8_t *)address = (uint8_t)value;
        break;
    case 4:
        *(int32_t *)address = (int32_t)value;
        break;
    default:
        *(int64_t *)address = value;
    }
}

static uint32_t float_bits(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Finite values stay finite and NaNs stay NaNs, with their sign. */
static uint16_t truncate_to_f16(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = float_bits(value) & 0x7FFFFFFF;
    if (magnitude >= 0x47800000) {
        return (uint16_t)(sign | (isnan(value) ? 0x7C01 | (magnitude >> 13 & 0x3FF)
                                               : 0x7BFFU + (magnitude == 0x7F800000)));
    }
    if (magnitude < 0x38800000) {
        return (uint16_t)(sign | (uint32_t)(fabsf(value) * 0x1p24F));
    }
    return (uint16_t)(sign | (magnitude - 0x38000000) >> 13);
}

static double widen_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31;
    int fraction = bits & 0x3FF;
    double magnitude = exponent == 0 ? ldexp(fraction, -24) : ldexp(fraction + 1024, exponent - 25);
    if (exponent == 31) {
        magnitude = fraction == 0 ? INFINITY : NAN;
    }
    return bits >> 15 ? -magnitude : magnitude;
}

double get_real(nextok_array array, int64_t index) {
    const void *address = element(array, index);
    if (array.dtype == NEXTOK_F16) {
        return widen_f16(*(const uint16_t *)address);
    }
    if (array.dtype == NEXTOK_BF16) {
        uint32_t bits = (uint32_t)((const uint16_t *)address)[0] << 16;
        float value = 0;
        memcpy(&value, &bits, sizeof value);
        return value;
    }
    return array.dtype == NEXTOK_F32 ? *(const float *)address : *(const double *)address;
}

void store_reals(nextok_array row, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (row.dtype == NEXTOK_F32) {
            ((float *)row.data)[i] = values[i];
        } else if (row.dtype == NEXTOK_F64) {
            ((double *)row.data)[i] = values[i];
        } else if (row.dtype == NEXTOK_F16) {
            ((uint16_t *)row.data)[i] = truncate_to_f16(values[i]);
        } else {
            ((uint16_t *)row.data)[i] =
                (uint16_t)(float_bits(values[i]) >> 16 | !!isnan(values[i]));
        }
    }
}

void set_real(nextok_array array, int64_t index, float value) {
    store_reals(nextok_scalar(element(array, index), (nextok_dtype)array.dtype), &value, 1);
}

/* ---- Copies --------------------------------------------------------------------------------- */

void copy_into(pool *owner, nextok_array target, nextok_array source) {
    (void)owner;
    if (target.device == NEXTOK_CPU && source.device == NEXTOK_CPU) {
        memcpy(span_start(target), span_start(source), span_bytes(source));
        return;
    }
    MUST_CUDA(cudaMemcpyAsync(span_start(target), span_start(source), span_bytes(source),
                              cudaMemcpyDefault, owner->stream));
    MUST_CUDA(cudaStreamSynchronize(owner->stream));
}

nextok_array copy_to(pool *owner, nextok_array array, int32_t device) {
    if (!present(array)) {
        return array;
    }
    size_t lead = (uintptr_t)span_start(array) % ALIGNMENT;
    char *start = allocate_on(owner, lead + span_bytes(array), device) + lead;
    nextok_array copy = array;
    copy.device = device;
    copy.data = start + ((char *)array.data - span_start(array));
    copy_into(owner, copy, array);
    return copy;
}

nextok_array move_to(pool *owner, nextok_array array, int32_t device) {
    return array.device == device ? array : copy_to(owner, array, device);
}

bool same_bytes(pool *owner, nextok_array left, nextok_array right) {
    if (!present(left) || !present(right)) {
        return present(left) == present(right);
    }
    return span_bytes(left) == span_bytes(right) &&
           memcmp(span_start(move_to(owner, left, NEXTOK_CPU)),
                  span_start(move_to(owner, right, NEXTOK_CPU)), span_bytes(left)) == 0;
}
