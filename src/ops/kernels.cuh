/* The dense operators' kernels. A CTA takes one tile of one row. Each thread takes a few spans of
 * it, a CTA's width apart, and issues all its loads of one kind before it waits for any. */
#ifndef NT_OPS_KERNELS_CUH
#define NT_OPS_KERNELS_CUH

#include "ops/jobs.h"
#include "ops/span.cuh"

/* Eager threads load their logits along with the tables. That saves a trip to memory, where the
 * others save the bytes of the spans that do not change. Neither stores those. */
template <int Threads, int Length, int Spans, bool Eager> struct nt_tiling {
    static constexpr int threads = Threads;
    static constexpr int length = Length; /* tokens in a span */
    static constexpr int spans = Spans;   /* for each thread */
    static constexpr bool eager = Eager;
    static constexpr int step = Threads * Length; /* from one of a thread's spans to the next */
    static constexpr int tokens = step * Spans;
};

/* Runs the statement after it for each of the thread's spans, with `token` at its start. */
#define NT_FOR_EACH_SPAN(span, token, first)                                                       \
    NT_UNROLL                                                                                      \
    for (int32_t span = 0, token = (first); span < Tiling::spans; span++, token += Tiling::step)

template <typename Tiling, int Dtype, int>
NT_INLINE void nt_edit_spans(const nt_repetition_job *job, int32_t row, int32_t first) {
    float penalty = Tiling::eager ? 0.0F : nt_real(&job->penalties, nt_row_at(row, 0));
    if (penalty == 1.0F) {
        return;
    }
    char *logits = nt_row_of(&job->logits, row);
    nt_reals<Dtype, Tiling::length> values[Tiling::spans];
    nt_span<1, Tiling::length> prompt[Tiling::spans] = {};
    nt_span<1, Tiling::length> output[Tiling::spans] = {};
    NT_FOR_EACH_SPAN(span, token, first) {
        if (token + Tiling::length <= job->logits.width) {
            nt_load_span(&prompt[span], nt_row_of(&job->prompt_mask, row), token, NT_TABLE);
            nt_load_span(&output[span], nt_row_of(&job->output_mask, row), token, NT_TABLE);
            if (Tiling::eager) {
                nt_load_span(&values[span], logits, token, NT_LOGITS);
            }
        }
    }
    penalty = Tiling::eager ? nt_real(&job->penalties, nt_row_at(row, 0)) : penalty;
    bool changes[Tiling::spans];
    NT_FOR_EACH_SPAN(span, token, first) {
        changes[span] = nt_span_or(&prompt[span]) | nt_span_or(&output[span]);
        if (!Tiling::eager && changes[span]) {
            nt_load_span(&values[span], logits, token, NT_LOGITS);
        }
    }
    NT_FOR_EACH_SPAN(span, token, first) {
        if (!changes[span]) {
            continue;
        }
        NT_UNROLL
        for (int32_t i = 0; i < Tiling::length; i++) {
            if (nt_span_bits(&prompt[span], i) | nt_span_bits(&output[span], i)) {
                const float value = nt_span_real<Dtype>(&values[span], i);
                nt_set_span_real<Dtype>(&values[span], i, nt_repetition_penalised(value, penalty));
            }
        }
        nt_store_span(&values[span], logits, token);
    }
}

/* For a whole warp. A lane for each penalty makes the three loads one. */
NT_INLINE nt_penalties nt_load_penalties(const nt_pool_job *job, int64_t entry) {
    const uint32_t kind = NT_MIN(threadIdx.x % 32, NT_POOL_PENALTIES - 1);
    const float penalty = nt_real(&job->penalties[kind], nt_row_at(entry, 0));
    return {__shfl_sync(~0U, penalty, NT_POOL_REPETITION),
            __shfl_sync(~0U, penalty, NT_POOL_FREQUENCY),
            __shfl_sync(~0U, penalty, NT_POOL_PRESENCE)};
}

template <typename Tiling, int Dtype, int BiasDtype>
NT_INLINE void nt_edit_spans(const nt_pool_job *job, int32_t row, int32_t first) {
    const int32_t request = job->rows_per_request == 1 ? row : row / job->rows_per_request;
    const int64_t entry = nt_integer(&job->indices, nt_row_at(request, 0));
    if (!nt_is_index(entry, job->entries)) {
        return;
    }
    nt_penalties penalties = Tiling::eager ? nt_penalties{} : nt_load_penalties(job, entry);
    char *logits = nt_row_of(&job->logits, row);
    nt_reals<Dtype, Tiling::length> values[Tiling::spans];
    nt_reals<BiasDtype, Tiling::length> biases[Tiling::spans] = {};
    nt_span<4, Tiling::length> counts[Tiling::spans] = {};
    NT_FOR_EACH_SPAN(span, token, first) {
        if (token + Tiling::length <= job->logits.width) {
            nt_load_span(&biases[span], nt_row_of(&job->bias, entry), token, NT_TABLE);
            if (Tiling::eager || nt_penalises(penalties)) {
                nt_load_span(&counts[span], nt_row_of(&job->counts, entry), token, NT_TABLE);
            }
            if (Tiling::eager) {
                nt_load_span(&values[span], logits, token, NT_LOGITS);
            }
        }
    }
    penalties = Tiling::eager ? nt_load_penalties(job, entry) : penalties;
    bool changes[Tiling::spans];
    NT_FOR_EACH_SPAN(span, token, first) {
        if (Tiling::eager && !nt_penalises(penalties)) {
            counts[span] = {};
        }
        changes[span] = nt_span_or(&counts[span]) | nt_span_or(&biases[span]);
        if (!Tiling::eager && changes[span]) {
            nt_load_span(&values[span], logits, token, NT_LOGITS);
        }
    }
    NT_FOR_EACH_SPAN(span, token, first) {
        if (!changes[span]) {
            continue;
        }
        NT_UNROLL
        for (int32_t i = 0; i < Tiling::length; i++) {
            const int32_t count = (int32_t)counts[span].words[i];
            const float bias = nt_span_real<BiasDtype>(&biases[span], i);
            if (nt_pool_edits(count, bias)) {
                const float value = nt_span_real<Dtype>(&values[span], i);
                nt_set_span_real<Dtype>(&values[span], i,
                                        nt_pool_edited(penalties, count, bias, value));
            }
        }
        nt_store_span(&values[span], logits, token);
    }
}

/* A span that loses all its tokens is written without being read. */
template <typename Tiling, int Dtype, int>
NT_INLINE void nt_edit_spans(const nt_mask_job *job, int32_t row, int32_t first) {
    const uint32_t all = ~0U >> (NT_BLOCK - Tiling::length);
    const int64_t entry = nt_masked_row(job, row);
    if (!nt_is_index(entry, job->entries)) {
        return;
    }
    char *logits = nt_row_of(&job->logits, entry);
    const uint32_t *mask = (const uint32_t *)nt_row_of(&job->mask, entry);
    nt_reals<Dtype, Tiling::length> values[Tiling::spans] = {};
    uint32_t words[Tiling::spans];
    NT_FOR_EACH_SPAN(span, token, first) {
        const bool inside = token + Tiling::length <= job->logits.width;
        const int32_t block = (int32_t)((uint32_t)token / NT_BLOCK);
        words[span] = !inside ? ~0U : block < job->mask.width ? mask[block] : 0;
        if (Tiling::eager && Tiling::length > 1 && inside) {
            nt_load_span(&values[span], logits, token, NT_LOGITS);
        }
    }
    uint32_t bans[Tiling::spans];
    NT_FOR_EACH_SPAN(span, token, first) {
        bans[span] = (~words[span] >> ((uint32_t)token % NT_BLOCK)) & all;
        if (!Tiling::eager && bans[span] != 0 && bans[span] != all) {
            nt_load_span(&values[span], logits, token, NT_LOGITS);
        }
    }
    NT_FOR_EACH_SPAN(span, token, first) {
        NT_UNROLL
        for (int32_t i = 0; i < Tiling::length; i++) {
            if (bans[span] & (1U << i)) {
                nt_set_span_real<Dtype>(&values[span], i, -INFINITY);
            }
        }
        if (bans[span]) {
            nt_store_span(&values[span], logits, token);
        }
    }
}

/* A kernel may be set up while the one before it ends, so this comes before its first read. */
NT_INLINE void nt_await_earlier_kernels(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
}

/* The grid is tiles by rows, and rows take two axes because each is limited to 65,535. */
template <typename Job, typename Tiling, int Dtype, int BiasDtype>
__global__ void __launch_bounds__(Tiling::threads) nt_edit_tile(const __grid_constant__ Job job) {
    const uint32_t row = blockIdx.z * gridDim.y + blockIdx.y;
    nt_await_earlier_kernels();
    if (row >= (uint32_t)job.rows) {
        return;
    }
    const uint32_t first = blockIdx.x * Tiling::tokens + threadIdx.x * Tiling::length;
    nt_edit_spans<Tiling, Dtype, BiasDtype>(&job, (int32_t)row, (int32_t)first);
    /* The first tile also takes the tokens after the row's last whole span. */
    const uint32_t rest = (uint32_t)job.logits.width % Tiling::length;
    if (rest > 0 && blockIdx.x == 0) {
        nt_edit_spans<nt_tiling<Tiling::threads, 1, 1, true>, Dtype, BiasDtype>(
            &job, (int32_t)row, job.logits.width - (int32_t)rest + (int32_t)threadIdx.x);
    }
}

static __global__ void nt_add_counts(const __grid_constant__ nt_count_job job) {
    const int64_t element = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    nt_await_earlier_kernels();
    if (element < job.length) {
        const nt_increment increment = nt_increment_at(&job, element);
        if (uint32_t *counter = nt_counter(&job, increment)) {
            atomicAdd(counter, increment.weight);
        }
    }
}

#endif
