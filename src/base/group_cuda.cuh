/* base/group.h on CUDA. A group is a thread block, or one warp where NT_GROUP_IS_WARP is defined.
 */
#ifndef NT_BASE_GROUP_CUDA_CUH
#define NT_BASE_GROUP_CUDA_CUH

#include "base/base.h"

#define NT_WARP 32
#define NT_ALL_LANES 0xffffffffU

/* Reads a special register anew at each use. The compiler would otherwise keep one copy, and what
 * follows from it, for the whole kernel, and spill them. */
#define NT_SPECIAL(name, least, most)                                                              \
    ({                                                                                             \
        int32_t special;                                                                           \
        asm volatile("mov.u32 %0, %%" name ";" : "=r"(special));                                   \
        __builtin_assume(special >= (least) && special <= (most));                                 \
        special;                                                                                   \
    })

NT_INLINE int32_t nt_lane(void) {
    return NT_SPECIAL("laneid", 0, NT_WARP - 1);
}

/* The warp's sum, from three 32-bit reductions of digits that cannot overflow. */
NT_INLINE uint64_t nt_warp_sum(uint64_t mine) {
    const uint64_t low = __reduce_add_sync(NT_ALL_LANES, (uint32_t)mine & 0xffffffU);
    const uint64_t middle = __reduce_add_sync(NT_ALL_LANES, (uint32_t)(mine >> 24) & 0xffffffU);
    const uint64_t high = __reduce_add_sync(NT_ALL_LANES, (uint32_t)(mine >> 48));
    return low + (middle << 24) + (high << 48);
}

NT_INLINE uint64_t nt_warp_max(uint64_t mine) {
    const uint32_t high = __reduce_max_sync(NT_ALL_LANES, (uint32_t)(mine >> 32));
    const uint32_t low = __reduce_max_sync(NT_ALL_LANES, mine >> 32 == high ? (uint32_t)mine : 0);
    return (uint64_t)high << 32 | low;
}

NT_INLINE uint64_t nt_warp_prefix(uint64_t mine, uint64_t *total) {
    uint64_t through_mine = mine;
    NT_UNROLL
    for (int32_t step = 1; step < NT_WARP; step *= 2) {
        const uint64_t earlier = __shfl_up_sync(NT_ALL_LANES, through_mine, step);
        through_mine += nt_lane() >= step ? earlier : 0;
    }
    *total = __shfl_sync(NT_ALL_LANES, through_mine, NT_WARP - 1);
    return through_mine - mine;
}

/* The group is the block's first threads. */
NT_INLINE int32_t nt_group_rank(void) {
    return (int32_t)threadIdx.x;
}

/* A cluster spans the grid's y axis. */
NT_INLINE int32_t nt_cluster_size(void) {
    return NT_SPECIAL("nctaid.y", 1, UINT16_MAX);
}

NT_INLINE int32_t nt_cluster_rank(void) {
    return NT_SPECIAL("ctaid.y", 0, UINT16_MAX);
}

#ifdef NT_GROUP_IS_WARP

#define NT_GROUP_SIZE NT_WARP

NT_INLINE void nt_group_sync(void) {
    __syncwarp();
}

NT_INLINE bool nt_group_any(bool mine) {
    __syncwarp();
    return __any_sync(NT_ALL_LANES, mine);
}

NT_INLINE int32_t nt_group_count(bool mine) {
    __syncwarp();
    return __popc(__ballot_sync(NT_ALL_LANES, mine));
}

NT_INLINE uint64_t nt_group_prefix(uint64_t mine, uint64_t *total) {
    __syncwarp();
    return nt_warp_prefix(mine, total);
}

NT_INLINE int32_t nt_group_first(bool mine) {
    __syncwarp();
    return __reduce_min_sync(NT_ALL_LANES, mine ? nt_lane() : NT_WARP);
}

NT_INLINE uint64_t nt_group_max(uint64_t mine) {
    __syncwarp();
    return nt_warp_max(mine);
}

#else

#define NT_GROUP_SIZE 512

NT_INLINE void nt_group_sync(void) {
    __syncthreads();
}

NT_INLINE bool nt_group_any(bool mine) {
    return __syncthreads_or(mine) != 0;
}

NT_INLINE int32_t nt_group_count(bool mine) {
    return __syncthreads_count(mine);
}

NT_INLINE uint64_t nt_group_prefix(uint64_t mine, uint64_t *total) {
    __shared__ uint64_t warp_sums[NT_GROUP_SIZE / NT_WARP];
    const int32_t warp = nt_group_rank() / NT_WARP;
    uint64_t of_warp = 0;
    const uint64_t within_warp = nt_warp_prefix(mine, &of_warp);
    if (nt_lane() == 0) {
        warp_sums[warp] = of_warp;
    }
    __syncthreads();
    const uint64_t sum = nt_lane() < NT_GROUP_SIZE / NT_WARP ? warp_sums[nt_lane()] : 0;
    __syncthreads();
    *total = nt_warp_sum(sum);
    return nt_warp_sum(nt_lane() < warp ? sum : 0) + within_warp;
}

NT_INLINE uint64_t nt_group_max(uint64_t mine) {
    __shared__ uint64_t warp_maxima[NT_GROUP_SIZE / NT_WARP];
    const uint64_t of_warp = nt_warp_max(mine);
    if (nt_lane() == 0) {
        warp_maxima[nt_group_rank() / NT_WARP] = of_warp;
    }
    __syncthreads();
    const uint64_t most = nt_lane() < NT_GROUP_SIZE / NT_WARP ? warp_maxima[nt_lane()] : 0;
    __syncthreads();
    return nt_warp_max(most);
}

NT_INLINE int32_t nt_group_first(bool mine) {
    uint64_t count = 0;
    return nt_group_any(mine) ? nt_group_count(nt_group_prefix(mine, &count) + mine == 0)
                              : NT_GROUP_SIZE;
}

#endif

NT_INLINE void nt_expect(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
}

NT_INLINE uint32_t nt_shared_add(uint32_t *target, uint32_t amount) {
    return atomicAdd(target, amount);
}

NT_INLINE uint32_t nt_shared_or(uint32_t *target, uint32_t bits) {
    return atomicOr(target, bits);
}

NT_INLINE void nt_shared_max(uint32_t *target, uint32_t value) {
    atomicMax(target, value);
}

NT_INLINE uint32_t nt_shared_claim(uint32_t *target, uint32_t value_if_zero) {
    return atomicCAS(target, 0U, value_if_zero);
}

#endif
