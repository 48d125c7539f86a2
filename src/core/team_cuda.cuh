/* core/team.h on CUDA. Before sm_90 there are no clusters, and a crew is one team. */
#ifndef NT_CORE_TEAM_CUDA_CUH
#define NT_CORE_TEAM_CUDA_CUH

#include "core/base.h"

#define NT_TEAM_SIZE 512
#define NT_WARP 32
#define NT_TEAM_WARPS (NT_TEAM_SIZE / NT_WARP)
#define NT_ALL_LANES 0xffffffffU

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NT_HAS_CLUSTERS 1
#else
#define NT_HAS_CLUSTERS 0
#endif

NT_INLINE int32_t nt_team_rank(void) {
    return (int32_t)threadIdx.x;
}

NT_INLINE int32_t nt_lane(void) {
    return (int32_t)(threadIdx.x % NT_WARP);
}

NT_INLINE int32_t nt_warp(void) {
    return (int32_t)(threadIdx.x / NT_WARP);
}

NT_INLINE void nt_team_sync(void) {
    __syncthreads();
}

NT_INLINE bool nt_team_any(bool mine) {
    return __syncthreads_or(mine) != 0;
}

NT_INLINE int32_t nt_team_count(bool mine) {
    return __syncthreads_count(mine);
}

/* The warp's sum, from three 32-bit reductions of digits that cannot overflow. */
NT_INLINE uint64_t nt_warp_sum(uint64_t mine) {
    const uint64_t low = __reduce_add_sync(NT_ALL_LANES, (uint32_t)mine & 0xffffffU);
    const uint64_t middle = __reduce_add_sync(NT_ALL_LANES, (uint32_t)(mine >> 24) & 0xffffffU);
    const uint64_t high = __reduce_add_sync(NT_ALL_LANES, (uint32_t)(mine >> 48));
    return low + (middle << 24) + (high << 48);
}

NT_INLINE uint64_t nt_team_prefix(uint64_t mine, uint64_t *total) {
    __shared__ uint64_t warp_sums[NT_TEAM_WARPS];
    uint64_t through_mine = mine;
    if (__any_sync(NT_ALL_LANES, mine != 0)) {
        NT_UNROLL
        for (int32_t step = 1; step < NT_WARP; step *= 2) {
            const uint64_t earlier = __shfl_up_sync(NT_ALL_LANES, through_mine, step);
            through_mine += nt_lane() >= step ? earlier : 0;
        }
    }
    if (nt_lane() == NT_WARP - 1) {
        warp_sums[nt_warp()] = through_mine;
    }
    __syncthreads();
    const uint64_t sum = nt_lane() < NT_TEAM_WARPS ? warp_sums[nt_lane()] : 0;
    __syncthreads();
    *total = nt_warp_sum(sum);
    return nt_warp_sum(nt_lane() < nt_warp() ? sum : 0) + through_mine - mine;
}

/* A crew is a cluster that spans the grid's y axis. */
NT_INLINE int32_t nt_crew_teams(void) {
    return (int32_t)gridDim.y;
}

NT_INLINE int32_t nt_crew_team(void) {
    return (int32_t)blockIdx.y;
}

NT_INLINE void nt_crew_sync(void) {
#if NT_HAS_CLUSTERS
    if (nt_crew_teams() > 1) {
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        return;
    }
#endif
    __syncthreads();
}

NT_INLINE uint32_t nt_shared_add(uint32_t *target, uint32_t amount) {
    return atomicAdd(target, amount);
}

NT_INLINE uint32_t nt_shared_or(uint32_t *target, uint32_t bits) {
    return atomicOr(target, bits);
}

NT_INLINE uint32_t nt_shared_claim(uint32_t *target, uint32_t value_if_zero) {
    return atomicCAS(target, 0U, value_if_zero);
}

#endif
