#include "api/check.h"

#include <errno.h>
#include <stdio.h>
#include <sys/random.h>

/* No array spans more bytes, so that offsets cannot overflow. */
#define MAX_EXTENT ((int64_t)1 << 56)

static const struct {
    const char *name;
    int32_t size;
} dtypes[] = {
    [NEXTOK_F32] = {"float32", 4}, [NEXTOK_F16] = {"float16", 2}, [NEXTOK_BF16] = {"bfloat16", 2},
    [NEXTOK_F64] = {"float64", 8}, [NEXTOK_I32] = {"int32", 4},   [NEXTOK_I64] = {"int64", 8},
    [NEXTOK_U32] = {"uint32", 4},  [NEXTOK_U64] = {"uint64", 8},  [NEXTOK_BOOL] = {"bool", 1},
};

#define DTYPE_END ((int32_t)(sizeof dtypes / sizeof *dtypes))

int32_t nt_dtype_size(int32_t dtype) {
    return dtypes[dtype].size;
}

nt_text nt_device_text(int32_t device) {
    nt_text result = {"cpu"};
    if (device != NEXTOK_CPU) {
        (void)snprintf(result.text, sizeof result.text, "cuda:%" PRId64,
                       (int64_t)device - NEXTOK_CUDA(0));
    }
    return result;
}

nt_text nt_shape_text(const nextok_array *array) {
    nt_text result = {"["};
    size_t length = 1;
    for (int64_t axis = 0; axis < array->ndim; axis++) {
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                                   axis ? ", " : "", array->shape[axis]);
    }
    result.text[length] = ']';
    return result;
}

nextok_error nt_import(const char *name, const void *given, void *options, size_t size) {
    NT_TRY(nt_check_pointer(name, given));
    const size_t given_size = *(const size_t *)given;
    if (given_size < sizeof given_size || given_size > size) {
        return NT_REFUSE(
            "%s.size is %zu, but must be in [%zu, %zu]: start from its nextok_default_*() "
            "value, of a header no newer than the library",
            name, given_size, sizeof given_size, size);
    }
    memcpy(options, given, given_size);
    return NEXTOK_OK;
}

static nextok_error refuse_type(const char *name, int32_t dtype, uint32_t types) {
    char allowed[96] = "";
    size_t length = 0;
    for (int32_t type = NEXTOK_F32; type < DTYPE_END; type++) {
        if (types & NT_TYPE(type)) {
            length += (size_t)snprintf(allowed + length, sizeof allowed - length, "%s%s",
                                       length ? ", " : "", dtypes[type].name);
        }
    }
    if (dtype < 0 || dtype >= DTYPE_END) {
        return NT_FAIL(NEXTOK_ERROR_TYPE, "%s has the unknown dtype %d, but must be one of: %s",
                       name, dtype, allowed);
    }
    return NT_FAIL(NEXTOK_ERROR_TYPE, "%s has dtype %s, but must be one of: %s", name,
                   dtypes[dtype].name, allowed);
}

static nextok_error check_layout(const char *name, const nextok_array *array) {
    if (array->ndim < 0 || array->ndim > 3) {
        return NT_REFUSE("%s has %" PRId64 " axes, but can have 3 at most", name, array->ndim);
    }
    bool empty = false;
    for (int64_t axis = 0; axis < array->ndim; axis++) {
        const int64_t length = array->shape[axis];
        int64_t extent = 0;
        if (length < 0 || length > INT32_MAX) {
            return NT_REFUSE("%s has shape %s, but each length must be in [0, %d]", name,
                             nt_shape_text(array).text, INT32_MAX);
        }
        if (__builtin_mul_overflow(NT_MAX(length, 1), array->strides[axis], &extent) ||
            extent > MAX_EXTENT || extent < -MAX_EXTENT) {
            return NT_REFUSE("%s has a stride of %" PRId64 ", which no memory can hold", name,
                             array->strides[axis]);
        }
        empty |= length == 0;
    }
    if (!empty && !array->data) {
        return NT_REFUSE("%s has shape %s, but its data is NULL", name, nt_shape_text(array).text);
    }
    if (!empty && ((uintptr_t)array->data & (uintptr_t)(dtypes[array->dtype].size - 1))) {
        return NT_REFUSE("%s is at address %p, but must be aligned to its %d-byte elements", name,
                         array->data, dtypes[array->dtype].size);
    }
    return NEXTOK_OK;
}

nextok_error nt_check_array(const char *name, const nextok_array *array, uint32_t types,
                            int32_t device, bool host_too) {
    if (!nt_present(array)) {
        return NT_REFUSE("%s is absent, but is required", name);
    }
    if (array->dtype < 0 || array->dtype >= DTYPE_END || !(types & NT_TYPE(array->dtype))) {
        return refuse_type(name, array->dtype, types);
    }
    if (array->device != device && !(host_too && array->device == NEXTOK_CPU)) {
        return NT_REFUSE("%s is on device %s, but must be on %s", name,
                         nt_device_text(array->device).text, nt_device_text(device).text);
    }
    return check_layout(name, array);
}

nextok_error nt_fresh_seed(uint64_t *seed) {
    while (getrandom(seed, sizeof *seed, 0) != (ssize_t)sizeof *seed) {
        if (errno != EINTR) {
            return NT_FAIL(NEXTOK_ERROR_SYSTEM,
                           "the system gave no random seed (errno %d); pass a seed", errno);
        }
    }
    return NEXTOK_OK;
}
