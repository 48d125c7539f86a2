/* A chunk is eight adjacent logits, as they are in memory: what one thread loads at a time. */
#ifndef NT_CUDA_CHUNK_CUH
#define NT_CUDA_CHUNK_CUH

#include "base/element.h"

#define NT_CHUNK 8
#define NT_BLOCK_CHUNKS (NT_BLOCK / NT_CHUNK)

template <int DTYPE> struct nt_chunk {
    static constexpr int32_t WORDS = DTYPE == NEXTOK_F32 ? 8 : 4;
    static constexpr uint32_t BANNED_WORD = DTYPE == NEXTOK_F32    ? 0xff800000U
                                            : DTYPE == NEXTOK_BF16 ? 0xff80ff80U
                                                                   : 0xfc00fc00U;
    uint32_t words[WORDS];
};

/* Calls function<dtype>(arguments...). */
#define NT_WITH_DTYPE(dtype, function, ...)                                                        \
    ((dtype) == NEXTOK_BF16  ? function<NEXTOK_BF16>(__VA_ARGS__)                                  \
     : (dtype) == NEXTOK_F32 ? function<NEXTOK_F32>(__VA_ARGS__)                                   \
                             : function<NEXTOK_F16>(__VA_ARGS__))

NT_INLINE bool nt_is_aligned(const void *pointer, uint32_t bytes) {
    return ((uint32_t)(uintptr_t)pointer & (bytes - 1)) == 0;
}

template <int DTYPE> NT_INLINE const char *nt_chunk_address(const void *row, int32_t first) {
    return (const char *)row + first * nt_element_size(DTYPE);
}

template <int DTYPE> NT_INLINE nt_chunk<DTYPE> nt_banned_chunk(void) {
    nt_chunk<DTYPE> chunk;
    NT_UNROLL
    for (int32_t i = 0; i < chunk.WORDS; i++) {
        chunk.words[i] = chunk.BANNED_WORD;
    }
    return chunk;
}

/* A `streamed` chunk is the first to leave the caches, which so keep the code and the slots. */
template <int DTYPE>
NT_INLINE nt_chunk<DTYPE> nt_load_aligned_chunk(const char *address, bool streamed) {
    nt_chunk<DTYPE> chunk;
    NT_UNROLL
    for (int32_t i = 0; i < chunk.WORDS; i += 4) {
        const uint4 *source = (const uint4 *)address + i / 4;
        const uint4 words = streamed ? __ldcs(source) : __ldg(source);
        chunk.words[i] = words.x;
        chunk.words[i + 1] = words.y;
        chunk.words[i + 2] = words.z;
        chunk.words[i + 3] = words.w;
    }
    return chunk;
}

/* For an address that is a multiple of 4. Neighbouring threads' loads meet in L1. */
template <int DTYPE> NT_INLINE nt_chunk<DTYPE> nt_load_chunk_by_words(const char *address) {
    nt_chunk<DTYPE> chunk;
    NT_UNROLL
    for (int32_t i = 0; i < chunk.WORDS; i++) {
        chunk.words[i] = __ldg((const uint32_t *)address + i);
    }
    return chunk;
}

/* For 16-bit elements that straddle words. It reads nothing outside the chunk. */
template <int DTYPE> NT_INLINE nt_chunk<DTYPE> nt_load_straddling_chunk(const char *address) {
    nt_chunk<DTYPE> chunk = nt_banned_chunk<DTYPE>();
    uint32_t previous = (uint32_t)__ldg((const uint16_t *)address) << 16;
    NT_UNROLL
    for (int32_t i = 0; i < 4; i++) {
        const char *next = address + 2 + 4 * i;
        const uint32_t word = i < 3 ? __ldg((const uint32_t *)next) : __ldg((const uint16_t *)next);
        chunk.words[i] = __funnelshift_r(previous, word, 16);
        previous = word;
    }
    return chunk;
}

/* For the chunk that the row's end cuts short; the rest is -inf. */
template <int DTYPE>
NT_INLINE nt_chunk<DTYPE> nt_load_short_chunk(const char *address, int32_t count) {
    nt_chunk<DTYPE> chunk = nt_banned_chunk<DTYPE>();
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK - 1; i++) {
        if (i < count && DTYPE == NEXTOK_F32) {
            chunk.words[i % chunk.WORDS] = __ldg((const uint32_t *)address + i);
        } else if (i < count) {
            const uint32_t half = __ldg((const uint16_t *)address + i);
            chunk.words[i / 2] = __byte_perm(chunk.words[i / 2], half, i % 2 ? 0x5410 : 0x3254);
        }
    }
    return chunk;
}

template <int DTYPE>
NT_INLINE nt_chunk<DTYPE> nt_load_any_chunk(const void *row, int32_t vocab, int32_t first) {
    const char *address = nt_chunk_address<DTYPE>(row, first);
    if (!NT_RARELY(first + NT_CHUNK > vocab || !nt_is_aligned(row, 16))) {
        return nt_load_aligned_chunk<DTYPE>(address, false);
    }
    if (first + NT_CHUNK > vocab) {
        return first < vocab ? nt_load_short_chunk<DTYPE>(address, vocab - first)
                             : nt_banned_chunk<DTYPE>();
    }
    return DTYPE == NEXTOK_F32 || nt_is_aligned(row, 4) ? nt_load_chunk_by_words<DTYPE>(address)
                                                        : nt_load_straddling_chunk<DTYPE>(address);
}

/* Whether each chunk is aligned, and all inside the row or all outside. */
NT_INLINE bool nt_has_whole_chunks(const void *row, int32_t vocab) {
    return (((uint32_t)(uintptr_t)row & 15) | ((uint32_t)vocab % NT_CHUNK)) == 0;
}

/* Loads COUNT chunks of such a row that are `step` tokens apart, all in flight at once. */
template <int DTYPE, int COUNT>
NT_INLINE void nt_load_whole_chunks(const void *row, int32_t vocab, int32_t first, int32_t step,
                                    nt_chunk<DTYPE> *chunks, bool streamed = true) {
    const char *address = nt_chunk_address<DTYPE>(row, first);
    NT_UNROLL
    for (int32_t i = 0; i < COUNT; i++) {
        chunks[i] =
            first + i * step < vocab
                ? nt_load_aligned_chunk<DTYPE>(nt_chunk_address<DTYPE>(address, i * step), streamed)
                : nt_banned_chunk<DTYPE>();
    }
}

/* The same for any row. `whole` says that all are inside it. */
template <int DTYPE, int COUNT>
NT_INLINE void nt_load_chunks(const void *row, int32_t vocab, int32_t first, int32_t step,
                              bool whole, nt_chunk<DTYPE> *chunks, bool streamed = true) {
    const char *address = nt_chunk_address<DTYPE>(row, first);
#define NT_LOAD_EACH(load)                                                                         \
    NT_UNROLL for (int32_t i = 0; i < COUNT; i++) {                                                \
        chunks[i] = load;                                                                          \
    }
    const int32_t apart = step * nt_element_size(DTYPE);
    if (!NT_RARELY(!whole || !nt_is_aligned(row, 16))) {
        NT_LOAD_EACH(nt_load_aligned_chunk<DTYPE>(address + i * apart, streamed))
    } else if (nt_has_whole_chunks(row, vocab)) {
        nt_load_whole_chunks<DTYPE, COUNT>(row, vocab, first, step, chunks, streamed);
    } else if (!whole) {
        NT_LOAD_EACH(nt_load_any_chunk<DTYPE>(row, vocab, first + i * step))
    } else if (DTYPE == NEXTOK_F32 || nt_is_aligned(row, 4)) {
        NT_LOAD_EACH(nt_load_chunk_by_words<DTYPE>(address + i * apart))
    } else {
        NT_LOAD_EACH(nt_load_straddling_chunk<DTYPE>(address + i * apart))
    }
#undef NT_LOAD_EACH
}

template <int DTYPE> NT_INLINE float nt_chunk_value(const nt_chunk<DTYPE> *chunk, int32_t i) {
    if (DTYPE == NEXTOK_F32) {
        return nt_bits_float(chunk->words[i % chunk->WORDS]);
    }
    const uint32_t word = chunk->words[i / 2];
    if (DTYPE == NEXTOK_BF16) {
        return nt_bits_float(i % 2 ? word & 0xffff0000U : word << 16);
    }
    return nt_widen_f16((uint16_t)(i % 2 ? word >> 16 : word));
}

/* Sets to -inf the logits whose bit is clear among the lowest eight. */
template <int DTYPE> NT_INLINE void nt_chunk_keep(nt_chunk<DTYPE> *chunk, uint32_t bits) {
    NT_UNROLL
    for (int32_t i = 0; i < chunk->WORDS; i++) {
        if (DTYPE == NEXTOK_F32) {
            chunk->words[i] = bits >> i & 1U ? chunk->words[i] : chunk->BANNED_WORD;
            continue;
        }
        /* The product puts four bits at the signs of four bytes, and prmt spreads two of those. */
        const uint32_t signs = (bits >> (i / 2 * 4) & 15U) * 0x10204080U;
        uint32_t kept;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(kept) : "r"(signs), "r"(i % 2 ? 0xbbaaU : 0x9988U));
        chunk->words[i] = (chunk->words[i] & kept) | (chunk->BANNED_WORD & ~kept);
    }
}

/* The maximum of each element of two words; NaN if either is. */
template <int DTYPE> NT_INLINE uint32_t nt_max_words(uint32_t a, uint32_t b) {
    uint32_t most;
    if (DTYPE == NEXTOK_F32) {
        asm("{ .reg .f32 x, y; mov.b32 x, %1; mov.b32 y, %2; max.NaN.f32 x, x, y; mov.b32 %0, x; }"
            : "=r"(most)
            : "r"(a), "r"(b));
    } else if (DTYPE == NEXTOK_BF16) {
        asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(most) : "r"(a), "r"(b));
    } else {
        asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(most) : "r"(a), "r"(b));
    }
    return most;
}

NT_INLINE float nt_max_or_nan(float a, float b) {
    return nt_bits_float(nt_max_words<NEXTOK_F32>(nt_float_bits(a), nt_float_bits(b)));
}

/* How many of the logits are above `floor`, which is one of their type, or with `ties` at least
 * that. */
template <int DTYPE>
NT_INLINE uint32_t nt_chunk_count(const nt_chunk<DTYPE> *chunk, float floor, bool ties) {
    uint32_t bits = 0; /* 16 for each */
    NT_UNROLL
    for (int32_t i = 0; i < chunk->WORDS; i++) {
        if (DTYPE == NEXTOK_F32) {
            const float logit = nt_chunk_value(chunk, i);
            bits += (ties ? logit >= floor : logit > floor) ? 16 : 0;
        } else if (DTYPE == NEXTOK_BF16) {
            const __nv_bfloat162 pair = *(const __nv_bfloat162 *)&chunk->words[i];
            const __nv_bfloat162 floors = __float2bfloat162_rn(floor);
            bits += __popc(ties ? __hge2_mask(pair, floors) : __hgt2_mask(pair, floors));
        } else {
            const __half2 pair = *(const __half2 *)&chunk->words[i];
            const __half2 floors = __float2half2_rn(floor);
            bits += __popc(ties ? __hge2_mask(pair, floors) : __hgt2_mask(pair, floors));
        }
    }
    return bits / 16;
}

/* NaN if any logit is. */
template <int DTYPE> NT_INLINE float nt_chunk_max(nt_chunk<DTYPE> chunk) {
    NT_UNROLL
    for (int32_t half = chunk.WORDS / 2; half > 0; half /= 2) {
        NT_UNROLL
        for (int32_t i = 0; i < half; i++) {
            chunk.words[i] = nt_max_words<DTYPE>(chunk.words[i], chunk.words[i + half]);
        }
    }
    return DTYPE == NEXTOK_F32
               ? nt_chunk_value(&chunk, 0)
               : nt_max_or_nan(nt_chunk_value(&chunk, 0), nt_chunk_value(&chunk, 1));
}

/* Stores those of the eight values that are inside the row. */
template <int DTYPE>
NT_INLINE void nt_store_values(void *row, int32_t vocab, int32_t first, const float *values) {
    if (!nt_is_aligned(row, 16) || first + NT_CHUNK > vocab) {
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            if (first + i < vocab) {
                nt_store_element(row, DTYPE, first + i, values[i]);
            }
        }
        return;
    }
    uint32_t words[NT_CHUNK];
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        words[i] = DTYPE == NEXTOK_F32    ? nt_float_bits(values[i])
                   : DTYPE == NEXTOK_BF16 ? nt_narrow_bf16(values[i])
                                          : nt_narrow_f16(values[i]);
    }
    uint4 *to = (uint4 *)nt_chunk_address<DTYPE>(row, first);
    if (DTYPE == NEXTOK_F32) {
        to[0] = make_uint4(words[0], words[1], words[2], words[3]);
        to[1] = make_uint4(words[4], words[5], words[6], words[7]);
    } else {
        to[0] = make_uint4(words[0] | words[1] << 16, words[2] | words[3] << 16,
                           words[4] | words[5] << 16, words[6] | words[7] << 16);
    }
}

/* Starts to bring a cache line into L2. */
NT_INLINE void nt_prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

#endif
