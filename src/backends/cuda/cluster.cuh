/* How the thread blocks (CTAs) of a cluster talk. Before sm_90 a cluster is one CTA, which never
 * does.
 *
 * In an exchange every CTA sends every CTA a record, and perhaps more, straight into its shared
 * memory, and waits until it has all that is due. A cluster barrier would do too, but its fences
 * cost several times the whole exchange. A CTA sends only when it is done with the last exchange,
 * so nobody is ever more than one ahead, and two inboxes taken in turns are enough. */
#ifndef NT_CUDA_CLUSTER_CUH
#define NT_CUDA_CLUSTER_CUH

#include "backends/cuda/device.h"
#include "backends/cuda/record.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NT_HAS_CLUSTERS 1
#else
#define NT_HAS_CLUSTERS 0
#endif

static __shared__ struct {
    nt_record inbox[2][NT_MAX_CLUSTER_SIZE];
    uint64_t arrivals[2]; /* an mbarrier for each inbox, which counts the bytes due */
    uint32_t turn;        /* how many exchanges there have been */
    uint32_t found;       /* the CTA's NAN and INF flags */
} nt_mail;

/* Starts to bring so many bytes into L2, from sm_90 on. Both arguments are multiples of 16. */
NT_INLINE void nt_prefetch_bytes([[maybe_unused]] const void *start,
                                 [[maybe_unused]] uint32_t bytes) {
#if NT_HAS_CLUSTERS
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(start), "r"(bytes));
#endif
}

NT_INLINE int32_t nt_cluster_log2(void) {
    return __popc(nt_cluster_size() - 1);
}

#if NT_HAS_CLUSTERS && NT_CAN_BUILD_CLUSTERS

NT_INLINE uint32_t nt_shared_address(const void *mine) {
    return (uint32_t)__cvta_generic_to_shared(mine);
}

/* The same place in another CTA's shared memory. */
NT_INLINE uint32_t nt_address_in_cta(const void *mine, int32_t cta) {
    uint32_t theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(theirs)
        : "r"(nt_shared_address(mine)), "r"(cta));
    return theirs;
}

/* These two are for every thread of the block, since no CTA may send to another before that one has
 * started. */
NT_INLINE void nt_announce_start(void) {
    if (threadIdx.x < 2) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                     "fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(nt_shared_address(&nt_mail.arrivals[threadIdx.x]))
                     : "memory");
    }
    __syncwarp();
    __cluster_barrier_arrive_relaxed();
}

NT_INLINE void nt_await_starts(void) {
    __cluster_barrier_wait();
}

/* These write to `place` in a CTA's memory, as part of exchange number `turn`. */
NT_INLINE void nt_send_word(uint32_t turn, uint32_t *place, int32_t cta, uint32_t word) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
                 :
                 : "r"(nt_address_in_cta(place, cta)), "r"(word),
                   "r"(nt_address_in_cta(&nt_mail.arrivals[turn & 1U], cta))
                 : "memory");
}

NT_INLINE void nt_send_long(uint32_t turn, uint64_t *place, int32_t cta, uint64_t value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u64 [%0], %1, [%2];"
                 :
                 : "r"(nt_address_in_cta(place, cta)), "l"(value),
                   "r"(nt_address_in_cta(&nt_mail.arrivals[turn & 1U], cta))
                 : "memory");
}

/* For one warp of the block. Sends the record to every CTA, and says that `extra_bytes` are due
 * here besides their records. */
NT_INLINE void nt_post(uint32_t turn, nt_record record, uint32_t extra_bytes) {
    const uint64_t *arrivals = &nt_mail.arrivals[turn & 1U];
    const int32_t cta = nt_lane() / 2; /* each of two lanes sends it half of the record */
    const bool tail = nt_lane() % 2;
    const uint64_t low =
        tail ? (uint64_t)record.most << 32 | nt_float_bits(record.noise) : record.first;
    const uint64_t high = tail ? nt_mail.found : record.second;
    const uint32_t place = nt_address_in_cta(&nt_mail.inbox[turn & 1U][nt_cluster_rank()], cta);
    asm volatile("{ .reg .pred sends, leads;\n"
                 "setp.lt.s32 sends, %4, %5;\n"
                 "setp.eq.s32 leads, %6, 0;\n"
                 "@sends st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.u64 [%0], {%1, "
                 "%2}, [%3];\n"
                 "@leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [%7], %8; }"
                 :
                 : "r"(place + (tail ? 16 : 0)), "l"(low), "l"(high),
                   "r"(nt_address_in_cta(arrivals, cta)), "r"(cta), "r"(nt_cluster_size()),
                   "r"(nt_lane()), "r"(nt_shared_address(arrivals)),
                   "r"(nt_cluster_size() * (uint32_t)sizeof record + extra_bytes)
                 : "memory");
}

/* Waits for all that is due, and gives the inbox. */
NT_INLINE const nt_record *nt_receive(uint32_t turn) {
    asm volatile("{ .reg .pred done;\n"
                 "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra WAIT; }"
                 :
                 : "r"(nt_shared_address(&nt_mail.arrivals[turn & 1U])), "r"(turn >> 1 & 1U)
                 : "memory");
    return nt_mail.inbox[turn & 1U];
}

#else

NT_INLINE void nt_announce_start(void) {}
NT_INLINE void nt_await_starts(void) {}
NT_INLINE void nt_send_word(uint32_t, uint32_t *, int32_t, uint32_t) {}
NT_INLINE void nt_send_long(uint32_t, uint64_t *, int32_t, uint64_t) {}

NT_INLINE void nt_post(uint32_t, nt_record, uint32_t) {}

NT_INLINE const nt_record *nt_receive(uint32_t) {
    return nt_mail.inbox[0];
}

#endif

NT_INLINE void nt_assemble_cluster(void) {
    if (nt_cluster_size() > 1) {
        nt_announce_start();
        nt_await_starts();
    }
}

/* One whole exchange, by one warp. */
NT_INLINE const nt_record *nt_trade(nt_record record, uint32_t extra_bytes) {
    const uint32_t turn = nt_mail.turn;
    __syncwarp();
    nt_post(turn, record, extra_bytes);
    if (nt_lane() == 0) {
        nt_mail.turn = turn + 1;
    }
    __syncwarp();
    return nt_receive(turn);
}

/* Combines the CTAs' records. */
NT_INLINE nt_record nt_cluster_combine(nt_record of_cta, nt_rule rule) {
    return nt_cluster_size() == 1 ? of_cta
                                  : nt_combine_array(nt_trade(of_cta, 0), nt_cluster_size(), rule);
}

NT_INLINE void nt_cluster_meet(void) {
    __syncwarp();
    if (nt_cluster_size() > 1) {
        nt_trade({}, 0);
    }
}

NT_INLINE void nt_cluster_sync(void) {
    __syncwarp();
    if (nt_cluster_size() > 1) {
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
        nt_trade({}, 0);
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
    }
}

/* Every CTA's flags, as of the last exchange. */
NT_INLINE uint32_t nt_cluster_found(void) {
    if (nt_cluster_size() == 1) {
        return nt_mail.found;
    }
    const nt_record *inbox = nt_mail.inbox[~nt_mail.turn & 1U];
    return __reduce_or_sync(NT_ALL_LANES, inbox[nt_lane() & (nt_cluster_size() - 1)].found);
}

#endif
