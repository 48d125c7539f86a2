/* The fast CPU back end. This file is compiled once for each ISA. */
#include "backends/host/kernel.h"

#include "backends/cpu/declined.h"
#include "backends/cpu/histogram.h"
#include "backends/cpu/race.h"
#include "backends/cpu/reduce.h"
#include "backends/cpu/search.h"
#include "backends/cpu/summarise.h"
#include "backends/cpu/write.h"
#include "backends/host/one_thread.h"
#include "driver/request.h"

static int32_t tile_count(int32_t vocab) {
    return NT_ROUND_UP(NT_CEIL_DIV(vocab, NT_BLOCK * NT_BLOCK), NT_CEILING_TILES);
}

/* The scratch is four arrays of four bytes a block, and then the rest of the work. */
static size_t scratch_size(int32_t vocab) {
    return 4 * (size_t)tile_count(vocab) * sizeof(nt_lanes) + sizeof(nt_work);
}

static void run_request(const nt_job *job, int32_t request, int64_t slot_id, bool repeated,
                        void *scratch) {
    const ptrdiff_t tiles = tile_count(job->vocab);
    nt_lanes *arrays = scratch;
    nt_work *work = (nt_work *)(arrays + 4 * tiles);
    work->tiles = (int32_t)tiles;
    work->raw_summary = NULL;
    work->bounds = arrays;
    work->raw_bounds = arrays + tiles;
    work->spare = arrays + 2 * tiles;
    work->picked = (int32_t *)(arrays + 3 * tiles);
    for (int32_t block = NT_CEIL_DIV(job->vocab, NT_BLOCK); block < tiles * NT_BLOCK; block++) {
        *nt_value_at(work->bounds, block) = -INFINITY;
        *nt_value_at(work->raw_bounds, block) = -INFINITY;
    }
    nt_run_request(work, job, job->form, request, slot_id, repeated);
    nt_leave_vectors();
}

const nt_kernel NT_FOR_ISA(kernel) = {scratch_size, run_request};
