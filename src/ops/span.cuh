/* A few adjacent elements that one thread moves between memory and registers at once. They stay
 * packed in words until one is needed, so that nothing waits for a load when it is issued. */
#ifndef NT_OPS_SPAN_CUH
#define NT_OPS_SPAN_CUH

#include "core/element.h"

/* The widest access, and so the most alignment that a span needs. */
#define NT_ACCESS_BYTES 16

/* `Length` elements of `Size` bytes; both are powers of two. */
template <int Size, int Length> struct alignas(NT_ACCESS_BYTES) nt_span {
    uint32_t words[NT_CEIL_DIV(Size * Length, 4)];
};

/* A span of logits or biases. */
template <int Dtype, int Length> using nt_reals = nt_span<Dtype == NEXTOK_F32 ? 4 : 2, Length>;

/* Tables are read once, so they are first to leave the cache; logits will be needed again. */
enum nt_reuse { NT_TABLE, NT_LOGITS };

template <typename Unit> NT_INLINE Unit nt_load_unit(const char *address, nt_reuse reuse) {
    return reuse == NT_TABLE ? __ldcs((const Unit *)address) : *(const Unit *)address;
}

template <int Size, int Length>
NT_INLINE void nt_load_span(nt_span<Size, Length> *span, const char *row, int32_t token,
                            nt_reuse reuse) {
    const char *address = row + token * Size;
    if constexpr (Size * Length == 1) {
        span->words[0] = nt_load_unit<uint8_t>(address, reuse);
    } else if constexpr (Size * Length == 2) {
        span->words[0] = nt_load_unit<uint16_t>(address, reuse);
    } else if constexpr (Size * Length == 4) {
        span->words[0] = nt_load_unit<uint32_t>(address, reuse);
    } else if constexpr (Size * Length == 8) {
        *(uint2 *)span->words = nt_load_unit<uint2>(address, reuse);
    } else {
        NT_UNROLL
        for (int32_t i = 0; i < Size * Length / NT_ACCESS_BYTES; i++) {
            ((uint4 *)span->words)[i] = nt_load_unit<uint4>(address + i * NT_ACCESS_BYTES, reuse);
        }
    }
}

template <int Size, int Length>
NT_INLINE void nt_store_span(const nt_span<Size, Length> *span, char *row, int32_t token) {
    char *address = row + token * Size;
    if constexpr (Size * Length == 2) {
        *(uint16_t *)address = (uint16_t)span->words[0];
    } else if constexpr (Size * Length == 4) {
        *(uint32_t *)address = span->words[0];
    } else if constexpr (Size * Length == 8) {
        *(uint2 *)address = *(const uint2 *)span->words;
    } else {
        NT_UNROLL
        for (int32_t i = 0; i < Size * Length / NT_ACCESS_BYTES; i++) {
            ((uint4 *)address)[i] = ((const uint4 *)span->words)[i];
        }
    }
}

template <int Size, int Length> NT_INLINE uint32_t nt_span_or(const nt_span<Size, Length> *span) {
    uint32_t all = 0;
    NT_UNROLL
    for (const uint32_t word : span->words) {
        all |= word;
    }
    return all;
}

template <int Size, int Length>
NT_INLINE uint32_t nt_span_bits(const nt_span<Size, Length> *span, int32_t index) {
    return (span->words[index * Size / 4] >> (index * Size % 4 * 8)) & (~0U >> (32 - 8 * Size));
}

template <int Dtype, int Length>
NT_INLINE float nt_span_real(const nt_reals<Dtype, Length> *span, int32_t index) {
    const uint32_t bits = nt_span_bits(span, index);
    return Dtype == NEXTOK_F32    ? nt_bits_float(bits)
           : Dtype == NEXTOK_BF16 ? nt_widen_bf16((uint16_t)bits)
                                  : nt_widen_f16((uint16_t)bits);
}

template <int Dtype, int Length>
NT_INLINE void nt_set_span_real(nt_reals<Dtype, Length> *span, int32_t index, float value) {
    if constexpr (Dtype == NEXTOK_F32) {
        span->words[index] = nt_float_bits(value);
    } else {
        const uint32_t half = Dtype == NEXTOK_BF16 ? nt_narrow_bf16(value) : nt_narrow_f16(value);
        uint32_t *word = &span->words[index / 2];
        *word = __byte_perm(*word, half, index % 2 ? 0x5410 : 0x3254);
    }
}

#endif
