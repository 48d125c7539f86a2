/* The CUDA platform: each entry makes the device current for as long as it needs it. */
#include "cuda/launch.h"
#include "cuda/staging.h"

static size_t workspace_size(const nt_runtime *runtime, int32_t vocab, int32_t slots) {
    (void)runtime;
    (void)vocab;
    (void)slots;
    return 0; /* a step works in shared memory alone */
}

/* The caller's streams are not known yet, so the zeroing is finished here, on a stream of its own.
 */
static cudaError_t zero_now(void *memory, size_t size) {
    cudaStream_t stream = NULL;
    cudaError_t result = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (!result) {
        result = cudaMemsetAsync(memory, 0, size, stream);
        result = result ? result : cudaStreamSynchronize(stream);
        (void)cudaStreamDestroy(stream);
    }
    return result;
}

static nextok_error allocate(int32_t device, size_t size, size_t zeroed, void **memory) {
    int previous = 0;
    NT_TRY(nt_enter_device(device, &previous));
    const enum cudaStreamCaptureMode mode = nt_relax_capture();
    cudaError_t result = cudaMalloc(memory, size);
    if (!result && zeroed > 0) {
        result = zero_now(*memory, zeroed);
        if (result) {
            (void)cudaFree(*memory);
        }
    }
    nt_restore_capture(mode);
    nt_leave_device(device, previous);
    const nextok_error error = nt_cuda_result(result, "allocate them");
    if (error) {
        nt_prefix_error("the sampler needs %zu bytes, but ", size);
    }
    return error;
}

static void release(int32_t device, void *memory) {
    int previous = 0;
    if (nt_enter_device(device, &previous) == NEXTOK_OK) {
        const enum cudaStreamCaptureMode mode = nt_relax_capture();
        (void)cudaFree(memory);
        nt_restore_capture(mode);
        nt_leave_device(device, previous);
    }
}

static nextok_error copy(int32_t device, void *to, const void *from, size_t size, void *stream) {
    int previous = 0;
    NT_TRY(nt_enter_device(device, &previous));
    const enum cudaStreamCaptureMode mode = nt_relax_capture();
    cudaError_t result = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    result = result ? result : cudaStreamSynchronize(stream);
    nt_restore_capture(mode);
    nt_leave_device(device, previous);
    return nt_cuda_result(result, "copy between the host and the device");
}

/* The default stream counts as capturing while a stream that it waits for does. */
static bool capturing(int32_t device, void *stream) {
    int previous = 0;
    if (nt_enter_device(device, &previous) != NEXTOK_OK) {
        return false; /* the call that follows meets the same failure, and reports it */
    }
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t result = cudaStreamIsCapturing(stream, &status);
    (void)cudaGetLastError();
    nt_leave_device(device, previous);
    return result == cudaErrorStreamCaptureImplicit || status != cudaStreamCaptureStatusNone;
}

static nextok_error stage(int32_t device, size_t size, nt_staging *staging) {
    int previous = 0;
    NT_TRY(nt_enter_device(device, &previous));
    const nextok_error error = nt_take_buffer(device, size, staging);
    nt_leave_device(device, previous);
    return error;
}

/* What surrounds a launch: making the device current, and sending and returning the staging. */
typedef struct launch {
    int32_t device;
    int previous;
    nt_staging *staging;
    cudaStream_t stream;
} launch;

static nextok_error end_launch(const launch *current, cudaError_t result) {
    if (!current->staging->held) {
        nt_return_buffer_after(current->staging, current->stream);
    }
    nt_leave_device(current->device, current->previous);
    return nt_cuda_result(result, "start the work on the stream");
}

static nextok_error begin_launch(launch *current, const nt_runtime *runtime, nt_staging *staging,
                                 void *stream) {
    *current = (launch){runtime->device, 0, staging, stream};
    const nextok_error error = nt_enter_device(current->device, &current->previous);
    if (error) {
        if (!staging->held) {
            nt_return_buffer(staging);
        }
        return error;
    }
    const cudaError_t sent = staging->sent ? cudaSuccess : nt_send_buffer(staging, current->stream);
    staging->sent = true;
    return sent ? end_launch(current, sent) : NEXTOK_OK;
}

static nextok_error run_job(const nt_runtime *runtime, const nt_job *job, nt_staging *staging,
                            void *stream) {
    launch current;
    NT_TRY(begin_launch(&current, runtime, staging, stream));
    const nt_device_limits *limits = nt_limits_of(runtime->device);
    return end_launch(&current,
                      job->requests ? nt_launch_job(limits, job, current.stream) : cudaSuccess);
}

static nextok_error run_history_job(const nt_runtime *runtime, const nt_history_job *job,
                                    nt_staging *staging, void *stream) {
    launch current;
    NT_TRY(begin_launch(&current, runtime, staging, stream));
    return end_launch(&current, nt_launch_history_job(job, current.stream));
}

static nextok_error run_commands(const nt_runtime *runtime, const nt_slots *slots, int32_t vocab,
                                 int32_t count, nt_staging *staging, void *stream) {
    launch current;
    NT_TRY(begin_launch(&current, runtime, staging, stream));
    const nt_command *commands = (const nt_command *)staging->device;
    return end_launch(&current, nt_launch_commands(slots, vocab, commands, count, current.stream));
}

const nt_platform nt_cuda_platform = {workspace_size,  allocate,    release,          copy,
                                      capturing,       stage,       nt_return_buffer, run_job,
                                      run_history_job, run_commands};
