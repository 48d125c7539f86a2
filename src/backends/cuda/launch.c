/* Plans and launches the kernels that decide rows. */
#include "backends/cuda/launch.h"

#include "backends/cuda/plan.h"

/* A thread block with fewer tiles than this saves less by its share than the barriers cost. */
#define FEWEST_TILES 4

/* Returns the bytes that the layout takes. */
static int32_t lay_out_summary(const nt_job *job, int32_t ctas, int32_t budget,
                               nt_summary_layout *layout) {
    const int32_t tiles = NT_CEIL_DIV(NT_CEIL_DIV(job->vocab, NT_TILE), ctas);
    const bool raw =
        job->form.wants_raw && (job->form.has_slots || job->mask.dtype != NEXTOK_ABSENT);
    for (layout->shift = 0;; layout->shift++) {
        const int32_t bounds = NT_ROUND_UP(NT_CEIL_DIV(tiles * NT_BLOCK, 1 << layout->shift), 4);
        layout->raw_bounds_at = bounds;
        layout->tile_sums_at = raw ? 2 * bounds : bounds;
        const int32_t bytes =
            layout->tile_sums_at * (int32_t)sizeof(uint32_t) + tiles * (int32_t)sizeof(nt_tile_sum);
        if (bytes <= budget) {
            return bytes;
        }
    }
}

static cudaLaunchConfig_t configure(int32_t clusters, int32_t ctas, int32_t bytes,
                                    cudaStream_t stream, cudaLaunchAttribute *attributes) {
    if (ctas > 1) {
        attributes[0] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                              .val.clusterDim = {1, (unsigned)ctas, 1}};
    }
    return (cudaLaunchConfig_t){.gridDim = {(unsigned)clusters, (unsigned)ctas, 1},
                                .blockDim = {NT_THREADS, 1, 1},
                                .dynamicSmemBytes = (size_t)bytes,
                                .stream = stream,
                                .attrs = attributes,
                                .numAttrs = ctas > 1};
}

/* How many clusters of 2^log2 thread blocks run at once on the processors that a stream may use. */
static int32_t count_clusters(const nt_device_limits *limits, int32_t log2, cudaStream_t stream) {
    cudaLaunchAttribute attribute;
    const cudaLaunchConfig_t config =
        configure(1, 1 << log2, limits->shared_bytes, stream, &attribute);
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, nt_step_kernel.function, &config)) {
        (void)cudaGetLastError();
        return 0;
    }
    return clusters;
}

/* The largest size at which all the clusters run at once. */
static int32_t choose_cluster_size(const nt_device_limits *limits, const nt_job *job,
                                   int32_t clusters, cudaStream_t stream) {
    int32_t log2 = NT_MAX_CLUSTER_LOG2;
    while (log2 > 0 && (clusters > limits->resident_clusters[log2] ||
                        job->vocab < (FEWEST_TILES * NT_TILE << log2))) {
        log2--;
    }
    /* A green context has only some of the processors, and may not fit a large cluster at all. */
    if (log2 > 0 && nt_context_of(stream) != limits->context) {
        while (log2 > 0 && clusters > count_clusters(limits, log2, stream)) {
            log2--;
        }
    }
    return 1 << log2;
}

/* All of the step's plan but its layout. */
static nt_launch_plan plan_step(const nt_job *job) {
    const nt_drafts *drafts = &job->drafts;
    const bool verifies = job->form.operation == NT_VERIFY;
    nt_launch_plan plan = {0};
    plan.chains = verifies && job->form.has_slots && !nt_given(&drafts->parents) &&
                  !drafts->by_blocks && drafts->most <= NT_MAX_ASSUMED &&
                  job->requests <= INT32_MAX / (NT_MAX_ASSUMED + 1);
    plan.inner = plan.chains ? drafts->most + 1 : job->form.inner;
    plan.streams_early =
        (!verifies || (plan.chains && !nt_given(&drafts->ends))) && !nt_given(&job->logits_rows);
    return plan;
}

static cudaError_t launch_with(const nt_device_limits *limits, const nt_row_kernel *kernel,
                               void **arguments, int32_t clusters, int32_t ctas,
                               int32_t summary_bytes, cudaStream_t stream) {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config =
        configure(clusters, ctas, kernel->work_bytes + summary_bytes, stream, attributes);
    if (limits->overlaps_launches) { /* it waits for the kernel before it, before it reads */
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    }
    return cudaLaunchKernelExC(&config, kernel->function, arguments);
}

static cudaError_t launch(const nt_device_limits *limits, const nt_row_kernel *kernel,
                          const nt_job *job, nt_launch_plan plan, int32_t clusters, int32_t ctas,
                          cudaStream_t stream) {
    const int32_t summary_bytes =
        lay_out_summary(job, ctas, limits->shared_bytes - kernel->work_bytes, &plan.layout);
    return launch_with(limits, kernel, (void *[]){&plan, (void *)job}, clusters, ctas,
                       summary_bytes, stream);
}

/* Whether all that the job reports of a token is, at most, its processed logprob and rank. */
static bool reports_little(const nt_job *job) {
    const nt_outputs *outputs = &job->outputs;
    return !job->form.wants_kept &&
           (!job->form.wants_logprobs ||
            (job->form.logprobs_mode == NEXTOK_LOGPROBS_PROCESSED && !outputs->top_tokens.width &&
             !outputs->id_logprobs.width && !nt_given(&outputs->entropy)));
}

/* Where no request is running, a graph is being captured for any. */
static bool weighs_rows(const nt_job *job) {
    return job->kinds.nuclei || !job->kinds.all || job->form.wants_logprobs;
}

/* A row that the short kernel leaves waits for all of it, so it runs only if that is unlikely. It
 * weighs a row in a pass of its own, which takes too long in a cluster of two. */
static bool suits_short_kernel(const nt_device_limits *limits, const nt_job *job) {
    return job->form.operation == NT_SAMPLE && job->form.has_slots && !job->kinds.uncommon &&
           !job->linear && !nt_given(&job->logits_rows) && reports_little(job) &&
           (!weighs_rows(job) || job->requests <= limits->resident_clusters[2]);
}

/* Its thread blocks wait for each other often, so it pays to halve a large cluster if each then has
 * a processor to itself, unless there is that pass to make. `ctas` is the step's size. */
static int32_t choose_short_cluster_size(const nt_device_limits *limits, const nt_job *job,
                                         int32_t ctas, cudaStream_t stream) {
    if (ctas <= 4 || weighs_rows(job)) {
        return ctas;
    }
    const int32_t unshared =
        choose_cluster_size(limits, job, NT_CTAS_PER_SM * job->requests, stream);
    return NT_MAX(unshared, ctas / 2);
}

/* Sets *launched unless the row is too long for it. */
static cudaError_t launch_short(const nt_device_limits *limits, const nt_job *job,
                                int32_t step_ctas, cudaStream_t stream, bool *launched) {
    const bool is_bare = !job->form.has_row_arrays && !job->form.wants_logprobs;
    const nt_row_kernel *kernel = is_bare ? &nt_bare_short_kernel : &nt_short_kernel;
    const int32_t ctas = choose_short_cluster_size(limits, job, step_ctas, stream);
    int32_t blocks = NT_CEIL_DIV(job->vocab, NT_BLOCK * NT_QUAD * ctas) * NT_QUAD;
    const int32_t bytes = 2 * blocks * (int32_t)sizeof(uint32_t); /* a bound and a ceiling each */
    *launched = blocks <= NT_QUEUE_CAPACITY && kernel->work_bytes + bytes <= limits->shared_bytes;
    return *launched ? launch_with(limits, kernel, (void *[]){&blocks, (void *)job}, job->requests,
                                   ctas, bytes, stream)
                     : cudaSuccess;
}

/* A batch waits for its slowest row. So where a few hard rows would each get this many times more
 * thread blocks by themselves, they are left to a second launch. */
#define HARD_ROW_GAIN 4

static cudaError_t launch_step(const nt_device_limits *limits, const nt_job *job,
                               cudaStream_t stream) {
    nt_launch_plan plan = plan_step(job);
    const int32_t clusters = plan.chains ? job->requests * plan.inner : job->requests;
    const int32_t ctas = choose_cluster_size(limits, job, clusters, stream);
    const int32_t hard_rows = plan.chains ? 0 : job->kinds.hard;
    const int32_t hard_ctas = hard_rows ? choose_cluster_size(limits, job, hard_rows, stream) : 0;
    plan.hard_rows = hard_ctas >= HARD_ROW_GAIN * ctas ? hard_rows : 0;
    cudaError_t result = ctas > 1 && suits_short_kernel(limits, job)
                             ? launch_short(limits, job, ctas, stream, &plan.follows_short_kernel)
                             : cudaSuccess;
    result = result ? result : launch(limits, &nt_step_kernel, job, plan, clusters, ctas, stream);
    if (result || !plan.hard_rows) {
        return result;
    }
    plan.takes_hard_rows = true;
    plan.streams_early = false;
    return launch(limits, &nt_step_kernel, job, plan, hard_rows, hard_ctas, stream);
}

cudaError_t nt_launch_job(const nt_device_limits *limits, const nt_job *job, cudaStream_t stream) {
    const nt_launch_plan plain = {.inner = 1};
    return job->form.ranks ? launch(limits, &nt_shard_kernel, job, plain, job->requests, 1, stream)
                           : launch_step(limits, job, stream);
}

/* ---- Readying a device ---- */

static const nt_row_kernel *const KERNELS[] = {&nt_step_kernel, &nt_short_kernel,
                                               &nt_bare_short_kernel, &nt_shard_kernel};
enum { KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS };

static void count_resident_clusters(nt_device_limits *limits, cudaStream_t stream) {
    for (size_t i = 0; i < KERNEL_COUNT; i++) {
        (void)cudaFuncSetAttribute(KERNELS[i]->function,
                                   cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    }
    (void)cudaGetLastError();
    limits->context = nt_context_of(stream);
    for (int32_t log2 = 1; log2 <= NT_MAX_CLUSTER_LOG2; log2++) {
        limits->resident_clusters[log2] = count_clusters(limits, log2, stream);
    }
}

/* A kernel's first launch may enlarge the device's stacks, which waits for all that is running. So
 * that launch is made here, with nothing to do. */
static cudaError_t launch_idly(const nt_row_kernel *kernel, int32_t bytes, cudaStream_t stream) {
    nt_launch_plan plan = {0};
    nt_job job = {0};
    void *arguments[] = {&plan, &job};
    const cudaLaunchConfig_t config = configure(1, 1, bytes, stream, NULL);
    const cudaError_t result =
        cudaFuncSetAttribute(kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    return result ? result : cudaLaunchKernelExC(&config, kernel->function, arguments);
}

/* Two thread blocks a processor if that leaves the largest vocabulary room, coarsely summarised;
 * else one. */
static int32_t choose_shared_bytes(const struct cudaDeviceProp *properties, size_t static_bytes) {
    const size_t least = (size_t)nt_step_kernel.work_bytes +
                         3 * NEXTOK_MAX_VOCAB / NT_TILE * sizeof(nt_tile_sum) / 2;
    const size_t paired = properties->sharedMemPerMultiprocessor / NT_CTAS_PER_SM -
                          properties->reservedSharedMemPerBlock - static_bytes;
    return (int32_t)(paired >= least ? paired : properties->sharedMemPerBlockOptin - static_bytes);
}

cudaError_t nt_prepare_row_kernels(const struct cudaDeviceProp *properties,
                                   nt_device_limits *limits) {
    struct cudaFuncAttributes step;
    cudaStream_t stream = NULL; /* of its own, since any of the caller's may be in a capture */
    cudaError_t result = cudaFuncGetAttributes(&step, nt_step_kernel.function);
    result = result ? result : cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (result) {
        return result;
    }
    limits->shared_bytes = choose_shared_bytes(properties, step.sharedSizeBytes);
    /* What counts is the code that was built, which may be older than the device. */
    limits->overlaps_launches = step.ptxVersion >= 90;
    for (size_t i = 0; !result && i < KERNEL_COUNT; i++) {
        result = launch_idly(KERNELS[i], limits->shared_bytes, stream);
    }
    if (NT_CAN_BUILD_CLUSTERS && step.ptxVersion >= 90 && properties->clusterLaunch) {
        count_resident_clusters(limits, stream);
    }
    (void)cudaStreamDestroy(stream);
    return result;
}
