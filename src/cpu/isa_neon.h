/* cpu/isa_portable.h for 64-bit Arm. */
#ifndef NT_CPU_ISA_NEON_H
#define NT_CPU_ISA_NEON_H

#include <arm_neon.h>

#include "core/element.h"

#define NT_LANES 4

typedef float32x4_t nt_vec;

NT_INLINE nt_vec nt_vec_splat(float value) {
    return vdupq_n_f32(value);
}

NT_INLINE nt_vec nt_vec_load(const void *row, int32_t dtype, int64_t index) {
    if (dtype == NEXTOK_F32) {
        return vld1q_f32((const float *)row + index);
    }
    const uint16x4_t halves = vld1_u16((const uint16_t *)row + index);
    return dtype == NEXTOK_F16 ? vcvt_f32_f16(vreinterpret_f16_u16(halves))
                               : vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}

NT_INLINE uint16x4_t nt_vec_narrow_bf16(nt_vec values) {
    const uint32x4_t bits = vreinterpretq_u32_f32(values);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
    return vshrn_n_u32(vornq_u32(rounded, vceqq_f32(values, values)), 16);
}

NT_INLINE void nt_vec_store(void *row, int32_t dtype, int64_t index, nt_vec values) {
    if (dtype == NEXTOK_F32) {
        vst1q_f32((float *)row + index, values);
        return;
    }
    vst1_u16((uint16_t *)row + index, dtype == NEXTOK_F16
                                          ? vreinterpret_u16_f16(vcvt_f16_f32(values))
                                          : nt_vec_narrow_bf16(values));
}

NT_INLINE nt_vec nt_vec_max(nt_vec a, nt_vec b) {
    return vmaxq_f32(a, b);
}

NT_INLINE uint32x4_t nt_vec_lane_bits(void) {
    const uint32x4_t bits = {1, 2, 4, 8};
    return bits;
}

NT_INLINE nt_vec nt_vec_select(uint32_t word, int32_t first, nt_vec if_set, nt_vec otherwise) {
    const uint32x4_t bits = vshlq_u32(nt_vec_lane_bits(), vdupq_n_s32(first));
    return vbslq_f32(vtstq_u32(vdupq_n_u32(word), bits), if_set, otherwise);
}

NT_INLINE uint32_t nt_vec_at_least(nt_vec a, nt_vec b) {
    return vaddvq_u32(vandq_u32(vcgeq_f32(a, b), nt_vec_lane_bits()));
}

NT_INLINE nt_vec nt_vec_max_across(const nt_vec *vectors) {
    return vpmaxq_f32(vpmaxq_f32(vectors[0], vectors[1]), vpmaxq_f32(vectors[2], vectors[3]));
}

#endif
