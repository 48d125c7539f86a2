/* The part of primitives/backend.h that is trivial where one thread takes a row. */
#ifndef NT_HOST_ONE_THREAD_H
#define NT_HOST_ONE_THREAD_H

#include "primitives/backend.h"

NT_INLINE void nt_cluster_sync(void) {}

NT_INLINE void nt_cluster_meet(void) {}

NT_INLINE uint32_t nt_run_repeat_scan(nt_work *work, const nt_repeat_scan *scan, bool together) {
    (void)work;
    (void)together;
    return nt_scan_in_group(scan);
}

NT_INLINE void nt_expect_logits(const nt_job *job, nt_at source) {
    (void)job; /* the processor's own prefetching keeps up */
    (void)source;
}

#endif
