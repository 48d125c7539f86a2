/* The threads that work on one request together.
 *
 * On the host that is one thread, and everything here is trivial. On CUDA a *group* is the threads
 * of one thread block that run the shared code, and a *cluster* is the thread blocks that share a
 * row, each with its group. Shared code is run by every thread alike, so its branches must not
 * depend on the thread, and only the leader, thread 0, writes what all compute. */
#ifndef NT_BASE_GROUP_H
#define NT_BASE_GROUP_H

#include "base/base.h"

#ifdef __CUDACC__
#include "base/group_cuda.cuh"
#else

#define NT_GROUP_SIZE 1

NT_INLINE int32_t nt_group_rank(void) {
    return 0;
}

NT_INLINE void nt_group_sync(void) {}

/* Like every collective here, this also synchronises the group. */
NT_INLINE bool nt_group_any(bool mine) {
    return mine;
}

/* How many threads say true. */
NT_INLINE int32_t nt_group_count(bool mine) {
    return mine ? 1 : 0;
}

/* The lowest rank that says true, or the group's size. */
NT_INLINE int32_t nt_group_first(bool mine) {
    return mine ? 0 : 1;
}

NT_INLINE uint64_t nt_group_max(uint64_t mine) {
    return mine;
}

/* The sum over the threads of lower rank, and in *total over all. */
NT_INLINE uint64_t nt_group_prefix(uint64_t mine, uint64_t *total) {
    *total = mine;
    return 0;
}

NT_INLINE int32_t nt_cluster_size(void) {
    return 1;
}

NT_INLINE int32_t nt_cluster_rank(void) {
    return 0;
}

/* A hint that this will soon be read. A CPU runs ahead by itself. */
NT_INLINE void nt_expect(const void *address) {
    (void)address;
}

/* Updates to memory that the group shares. Most return the old value. */
NT_INLINE uint32_t nt_shared_add(uint32_t *target, uint32_t amount) {
    *target += amount;
    return *target - amount;
}

NT_INLINE uint32_t nt_shared_or(uint32_t *target, uint32_t bits) {
    const uint32_t old = *target;
    *target |= bits;
    return old;
}

NT_INLINE void nt_shared_max(uint32_t *target, uint32_t value) {
    *target = NT_MAX(*target, value);
}

NT_INLINE uint32_t nt_shared_claim(uint32_t *target, uint32_t value_if_zero) {
    const uint32_t old = *target;
    *target = old ? old : value_if_zero;
    return old;
}

#endif

NT_INLINE bool nt_group_leader(void) {
    return nt_group_rank() == 0;
}

NT_INLINE int32_t nt_cluster_threads(void) {
    return nt_cluster_size() * NT_GROUP_SIZE;
}

NT_INLINE int32_t nt_cluster_thread(void) {
    return nt_cluster_rank() * NT_GROUP_SIZE + nt_group_rank();
}

NT_INLINE bool nt_cluster_leader(void) {
    return nt_cluster_thread() == 0;
}

/* Deals 0 .. count - 1 out among the threads. */
// NOLINTBEGIN(bugprone-macro-parentheses): `index` is being declared
#define NT_GROUP_FOR(index, count)                                                                 \
    NT_NO_UNROLL for (int32_t index = nt_group_rank(); index < (count); index += NT_GROUP_SIZE)
#define NT_CLUSTER_FOR(index, count)                                                               \
    NT_NO_UNROLL for (int32_t index = nt_cluster_thread(); index < (count);                        \
                      index += nt_cluster_threads())
// NOLINTEND(bugprone-macro-parentheses)

/* Sixteen bytes, to clear and copy a slot's arrays by. */
typedef struct __attribute__((aligned(16), may_alias)) nt_bulk {
    uint32_t words[4];
} nt_bulk;

NT_INLINE void nt_clear(void *memory, uint32_t bytes) {
    const nt_bulk zero = {{0, 0, 0, 0}};
    NT_GROUP_FOR(i, (int32_t)(bytes / sizeof(nt_bulk))) {
        ((nt_bulk *)memory)[i] = zero;
    }
}

NT_INLINE void nt_copy(void *to, const void *from, uint32_t bytes) {
    NT_GROUP_FOR(i, (int32_t)(bytes / sizeof(nt_bulk))) {
        ((nt_bulk *)to)[i] = ((const nt_bulk *)from)[i];
    }
}

#endif
