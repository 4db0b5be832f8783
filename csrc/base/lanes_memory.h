// Moving lanes from and to memory. Widening is exact. Narrowing rounds to nearest even, and keeps
// NaN, infinities and subnormals. No pointer needs more than its type's own alignment.
#pragma once

#include "base/lanes.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace varlen {
inline namespace VARLEN_LANES {

// The 16-bit formats in integer arithmetic, on patterns held in the low half of 32 bits.
template <class T, Lane V>
VARLEN_INLINE V decode(Bits<V> pattern) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return reinterpret<V>(pattern << 16);
  } else {
    const Bits<V> magnitude = (pattern & 0x7FFFU) << 13;
    const V normal = reinterpret<V>(magnitude + (112U << 23));
    const V subnormal = reinterpret<V>(magnitude + (113U << 23)) - 0x1p-14F;
    const V special = reinterpret<V>(magnitude | 0x7F800000U);
    const V value = select(normal < 0x1p-14F, subnormal, select(normal < 0x1p16F, normal, special));
    return reinterpret<V>(bits_of(value) | (pattern & 0x8000U) << 16);
  }
}

template <class T, Lane V>
VARLEN_INLINE Bits<V> encode(V x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Not AVX-512's own instruction, which flushes subnormals.
    const Bits<V> bits = bits_of(x);
    return select(is_nan(x), bits | 0x400000U, bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  } else {
    const V magnitude = at_most(abs(x), splat<V>(0x1p16F));
    const Bits<V> bits = bits_of(magnitude);
    const Bits<V> normal = (bits - (112U << 23) + 0xFFFU + (bits >> 13 & 1U)) >> 13;
    // Floats in [0.5, 1) are as far apart as subnormal halves, so the sum does the rounding.
    const Bits<V> subnormal = bits_of(magnitude + 0.5F) - 0x3F000000U;
    const Bits<V> pattern = select(magnitude < 0x1p-14F, subnormal, normal);
    return select(is_nan(x), Bits<V>{} + 0x7E00U, pattern) | (bits_of(x) >> 16 & 0x8000U);
  }
}

// One value.
template <class T>
VARLEN_INLINE Compute<T> widen(T x) {
  if constexpr (sizeof(T) != 2) {
    return x;
  } else {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<T, Half>) return __half2float(__ushort_as_half(x.bits));
#elif defined(VARLEN_X86_LANES) && defined(__F16C__)
    if constexpr (std::is_same_v<T, Half>) return _cvtsh_ss(x.bits);
#endif
    return decode<T, float>(x.bits);
  }
}

template <class T>
VARLEN_INLINE T narrow(Compute<T> x) {
  if constexpr (sizeof(T) != 2) {
    return x;
  } else {
#ifdef __CUDA_ARCH__
    return {std::is_same_v<T, Half> ? __half_as_ushort(__float2half_rn(x))
                                    : __bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
    return {static_cast<uint16_t>(encode<T>(x))};
#endif
  }
}

// kLanes<T> values.
template <class T>
VARLEN_INLINE Lanes<T> load(const T* source) {
#ifdef __CUDACC__
  return widen(*source);
#else
  using V = Lanes<T>;
  std::conditional_t<sizeof(T) == 2, Vector<uint16_t, kLanes<T>>, V> raw;
  __builtin_memcpy(&raw, source, sizeof raw);
  if constexpr (sizeof(T) != 2) {
    return raw;
  } else {
#if defined(__AVX512F__)
    const auto halves = reinterpret<__m256i>(raw);
    if constexpr (std::is_same_v<T, Half>) return _mm512_maskz_cvtph_ps(0xFFFF, halves);
    return decode<T, V>(reinterpret<Bits<V>>(_mm512_maskz_cvtepu16_epi32(0xFFFF, halves)));
#elif defined(__AVX2__)
    const auto halves = reinterpret<__m128i>(raw);
    if constexpr (std::is_same_v<T, Half>) return _mm256_cvtph_ps(halves);
    return decode<T, V>(reinterpret<Bits<V>>(_mm256_cvtepu16_epi32(halves)));
#else
    return decode<T, V>(__builtin_convertvector(raw, Bits<V>));
#endif
  }
#endif
}

template <class T>
VARLEN_INLINE void store(T* target, Lanes<T> x) {
#ifdef __CUDACC__
  *target = narrow<T>(x);
#else
  const auto put = [target](auto raw) { __builtin_memcpy(target, &raw, sizeof raw); };
  if constexpr (sizeof(T) != 2) {
    put(x);
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, Half>) {
    put(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
  } else {
    put(_mm512_maskz_cvtepi32_epi16(0xFFFF, reinterpret<__m512i>(encode<T>(x))));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, Half>) {
    put(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const auto words = reinterpret<__m256i>(encode<T>(x));
    put(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  } else {
    put(__builtin_convertvector(encode<T>(x), Vector<uint16_t, kLanes<T>>));
#endif
  }
#endif
}

// The first `count` values, 0 <= count <= kLanes<T>; no memory past them is touched. The other
// lanes are `fill`.
template <class T>
VARLEN_INLINE Lanes<T> load(const T* source, int64_t count, Compute<T> fill = 0) {
#ifdef __CUDACC__
  return count > 0 ? widen(*source) : fill;
#else
  Bits<Lanes<T>> index;
  for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = lane;
  T staged[kLanes<T>] = {};
#if defined(__AVX512F__)
  const __mmask64 bytes = _bzhi_u64(~uint64_t{0}, count * sizeof(T));
  const __m512i raw = _mm512_maskz_loadu_epi8(bytes, source);
  __builtin_memcpy(staged, &raw, sizeof staged);
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) staged[lane] = source[lane];
  }
#endif
  return select(index < static_cast<Scalar<decltype(index)>>(count), load(staged),
                splat<Lanes<T>>(fill));
#endif
}

template <class T>
VARLEN_INLINE void store(T* target, Lanes<T> x, int64_t count) {
  T staged[kLanes<T>];
  store(staged, x);
#if defined(VARLEN_X86_LANES) && defined(__AVX512F__)
  __m512i raw = {};
  __builtin_memcpy(&raw, staged, sizeof staged);
  _mm512_mask_storeu_epi8(target, _bzhi_u64(~uint64_t{0}, count * sizeof(T)), raw);
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) target[lane] = staged[lane];
  }
#endif
}

#ifdef __CUDACC__
// Two neighbouring 16-bit values as one word, the first in its low half: half the conversions.
template <class T>
__device__ __forceinline__ float2 widen_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(reinterpret<__half2>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U)};
  }
}

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float first, float second) {
  if constexpr (std::is_same_v<T, Half>) {
    return reinterpret<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return reinterpret<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}
#endif

}  // namespace VARLEN_LANES
}  // namespace varlen
