/* The GPU's clock and read floor. */
#include "nextok.h"

extern "C" {
#include "bench.h"
#include "model.h"
}

#include <cuda_runtime.h>
#include <math.h>
#include <stdlib.h>

#define CHECK(call) check(call, #call)

enum { THREADS = 512, LOADS = 4, MIN_REPLAYS = 3, MAX_REPLAYS = 11 };

typedef struct gpu_timer {
    double floor;
    double between; /* what comes between two steps takes this long */
} gpu_timer;

static cudaStream_t stream;
static cudaEvent_t began, ended;

static void check(cudaError_t error, const char *call) {
    if (error != cudaSuccess) {
        bench_fail(call, cudaGetErrorString(error));
    }
}

/* The maximum of each row's 32-bit words as integers, which costs what a float maximum does. A row
 * is shared by gridDim.x CTAs, and an unaligned one is shifted down to a multiple of 16 bytes. */
static __global__ void __launch_bounds__(THREADS)
    row_maximum(const char *logits, size_t row_bytes, int *maxima) {
    const int4 *row = (const int4 *)((size_t)(logits + blockIdx.y * row_bytes) & ~(size_t)15);
    int last = (int)(row_bytes / sizeof(int4)) - 1;
    int maximum = 0;
    for (int at = blockIdx.x * THREADS * LOADS + threadIdx.x; at <= last;
         at += gridDim.x * THREADS * LOADS) {
        int4 words[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            words[i] = __ldg(row + min(at + i * THREADS, last));
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            maximum = max(maximum, max(max(words[i].x, words[i].y), max(words[i].z, words[i].w)));
        }
    }
    __shared__ int warps[THREADS / 32];
    maximum = __reduce_max_sync(~0U, maximum);
    if (threadIdx.x % 32 == 0) {
        warps[threadIdx.x / 32] = maximum;
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        maximum = __reduce_max_sync(~0U, warps[threadIdx.x % (THREADS / 32)]);
        if (threadIdx.x == 0) {
            atomicMax(maxima + blockIdx.y, maximum);
        }
    }
}

/* Keeps the device busy while the host queues a replay, so that the host's time is not counted. */
static __global__ void hold(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {
    }
}

static char *logits_of(const stage *s, int step) {
    return s->logits + (size_t)(step % s->buffers) * s->rows * s->row_bytes;
}

static void run_model(const stage *s, int step) {
    if (!s->config.warm) {
        model_run(logits_of(s, step), s->rows * s->row_bytes, stream);
    }
}

static void begin_capture(void) {
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

static cudaGraphExec_t end_capture(void) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaGraphUpload(executable, stream));
    return executable;
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* The median replay, in microseconds a step. With `restart`, each replay has its own seeds. */
static double time_graph(stage *s, cudaGraphExec_t graph, bool restart, double seconds) {
    double deadline = now_us() + seconds * 1e6;
    float ms[MAX_REPLAYS];
    int count = 0;
    for (; count < MIN_REPLAYS || (count < MAX_REPLAYS && now_us() < deadline); count++) {
        if (restart) {
            stage_restart(s, count);
        }
        hold<<<1, 1, 0, stream>>>(200000);
        CHECK(cudaEventRecord(began, stream));
        CHECK(cudaGraphLaunch(graph, stream));
        CHECK(cudaEventRecord(ended, stream));
        CHECK(cudaEventSynchronize(ended));
        CHECK(cudaEventElapsedTime(&ms[count], began, ended));
    }
    qsort(ms, count, sizeof *ms, compare_floats);
    return 1e3 * ms[count / 2] / s->steps;
}

static double time_model(stage *s, double seconds) {
    begin_capture();
    for (int step = 0; step < s->steps; step++) {
        run_model(s, step);
    }
    cudaGraphExec_t graph = end_capture();
    double us = time_graph(s, graph, false, seconds);
    CHECK(cudaGraphExecDestroy(graph));
    return us;
}

/* The best of several ways to split a row. */
static double time_floor(stage *s, double seconds) {
    int tiles = (int)((s->row_bytes - 1) / (THREADS * LOADS * sizeof(int4)) + 1);
    const int splits[] = {1, 2, (tiles + 1) / 2, tiles};
    double best = INFINITY;
    for (size_t i = 0; i < sizeof splits / sizeof *splits; i++) {
        begin_capture();
        for (int step = 0; step < s->steps; step++) {
            run_model(s, step);
            row_maximum<<<dim3(splits[i], s->rows), THREADS, 0, stream>>>(logits_of(s, step),
                                                                          s->row_bytes, s->rank);
        }
        cudaGraphExec_t graph = end_capture();
        best = fmin(best, time_graph(s, graph, false, seconds / 4));
        CHECK(cudaGraphExecDestroy(graph));
    }
    return best;
}

static timing gpu_time(stage *s, double seconds) {
    gpu_timer *timer = (gpu_timer *)s->timer;
    if (!timer) {
        s->timer = timer = (gpu_timer *)bench_alloc(sizeof *timer);
        timer->between = s->config.warm ? 0 : time_model(s, 4 * seconds);
        timer->floor = time_floor(s, seconds) - timer->between;
    }
    /* Any graph would give the same tokens, but its launches suit the requests that it was
     * captured with, as an eager call's do. */
    stage_restart(s, 0);
    stage_step(s, 0); /* loads the kernels */
    begin_capture();
    for (int step = 0; step < s->steps; step++) {
        run_model(s, step);
        stage_step(s, step);
    }
    cudaGraphExec_t graph = end_capture();
    timing result = {time_graph(s, graph, true, seconds) - timer->between, timer->floor};
    CHECK(cudaGraphExecDestroy(graph));
    return result;
}

static void gpu_forget(stage *s) {
    free(s->timer);
}

static const char *gpu_open(void) {
    static cudaDeviceProp properties;
    CHECK(cudaGetDeviceProperties(&properties, 0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&began));
    CHECK(cudaEventCreate(&ended));
    model_open();
    hold<<<1, 1, 0, stream>>>(50000000); /* lets an idle device raise its clocks */
    return properties.name;
}

static void *gpu_alloc(size_t bytes) {
    void *memory;
    CHECK(cudaMalloc(&memory, bytes));
    CHECK(cudaMemsetAsync(memory, 0, bytes, stream));
    return memory;
}

static void gpu_release(void *memory) {
    CHECK(cudaFree(memory));
}

static void gpu_copy(void *to, const void *from, size_t bytes) {
    CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
}

static void *gpu_stream(void) {
    return stream;
}

const platform GPU_PLATFORM = {NEXTOK_CUDA(0), gpu_open,   gpu_alloc, gpu_release,
                               gpu_copy,       gpu_stream, gpu_time,  gpu_forget};
