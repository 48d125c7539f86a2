/* How a head's kernels wait for each other, and read rows of weights. */
#ifndef NT_CUDA_HEAD_MEMORY_CUH
#define NT_CUDA_HEAD_MEMORY_CUH

#include "backends/cuda/head/kernels.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NT_IS_HOPPER_OR_LATER 1
#else
#define NT_IS_HOPPER_OR_LATER 0
#endif

NT_INLINE void nt_wait_for_last_kernel(void) {
#if NT_IS_HOPPER_OR_LATER
    cudaGridDependencySynchronize();
#endif
}

NT_INLINE void nt_set_up_next_kernel(void) {
#if NT_IS_HOPPER_OR_LATER
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/* A hint that so many bytes will soon be read. */
NT_INLINE void nt_fetch_to_l2([[maybe_unused]] const void *data, [[maybe_unused]] int32_t bytes) {
#if NT_IS_HOPPER_OR_LATER
    const uint64_t start = ((uint64_t)data + 15) & ~(uint64_t)15;
    const int32_t aligned = (bytes - (int32_t)(start - (uint64_t)data)) & -16;
    if (aligned > 0) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(start), "r"(aligned));
    }
#endif
}

/* The same for the nearest cache, by a whole thread block. */
NT_INLINE void nt_fetch_to_l1(const void *data, int32_t bytes) {
    NT_NO_UNROLL
    for (int32_t at = 32 * (int32_t)threadIdx.x; at < bytes; at += 32 * (int32_t)blockDim.x) {
        nt_expect((const char *)data + at);
    }
}

/* To save registers, the compiler would move each read down to its use, and wait for each in turn.
 */
NT_INLINE void nt_keep_reads_together(void) {
    __syncwarp();
}

NT_INLINE int32_t nt_row_bytes(const nt_column *matrix) {
    return matrix->width * nt_element_size(matrix->dtype);
}

/* The matrix's dtype if a lane can read its two elements of a dot product's turn at once, and
 * otherwise NEXTOK_ABSENT. */
static __host__ __device__ inline int32_t nt_paired_dtype(const nt_column *matrix) {
    const int64_t pair_bytes = matrix->dtype == NEXTOK_F32 ? 8 : 4;
    const int64_t offsets = (int64_t)matrix->data | matrix->outer_stride | matrix->inner_stride;
    return matrix->width % 2 == 0 && (offsets & (pair_bytes - 1)) == 0 ? matrix->dtype
                                                                       : (int32_t)NEXTOK_ABSENT;
}

/* Two adjacent elements of a row, from `first + offset` on; zeros past its end. A constant offset
 * costs no arithmetic. */
template <int Dtype> struct nt_pair {
    uint32_t halves;

    __device__ void read(const void *row, const nt_column &matrix, int32_t first, int32_t offset) {
        const uint16_t *from = (const uint16_t *)row + first;
        halves = offset < matrix.width - first ? *(const uint32_t *)(from + offset) : 0;
    }

    __device__ float2 widened() const {
        return Dtype == NEXTOK_BF16
                   ? make_float2(nt_bits_float(halves << 16), nt_bits_float(halves & 0xffff0000U))
                   : make_float2(nt_widen_f16((uint16_t)halves), nt_widen_f16(halves >> 16));
    }
};

template <> struct nt_pair<NEXTOK_F32> {
    float2 values;

    __device__ void read(const void *row, const nt_column &matrix, int32_t first, int32_t offset) {
        const float *from = (const float *)row + first;
        values = offset < matrix.width - first ? *(const float2 *)(from + offset) : float2{};
    }

    __device__ float2 widened() const {
        return values;
    }
};

template <> struct nt_pair<NEXTOK_ABSENT> : nt_pair<NEXTOK_F32> {
    __device__ void read(const void *row, const nt_column &matrix, int32_t first, int32_t offset) {
        const int32_t at = first + offset;
        values.x = at < matrix.width ? nt_load_element(row, matrix.dtype, at) : 0.0F;
        values.y = at + 1 < matrix.width ? nt_load_element(row, matrix.dtype, at + 1) : 0.0F;
    }
};

#endif
