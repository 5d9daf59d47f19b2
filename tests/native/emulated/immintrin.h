// The few AVX-512 intrinsics that csrc/isa/avx512.cpp uses, as plain loops, so that its tiling and
// indexing can be checked on a CPU without them.
#pragma once

#include <cmath>
#include <cstdint>

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
typedef VECTOR(float, 64) __m512;
typedef VECTOR(int32_t, 64) __m512i;
typedef VECTOR(_Float16, 32) __m256i;
typedef VECTOR(int8_t, 16) __m128i;
typedef VECTOR(uint8_t, 64) UnsignedBytes;
typedef VECTOR(int8_t, 64) SignedBytes;
typedef VECTOR(int16_t, 64) Shorts;
#define _MM_FROUND_TO_NEAREST_INT 0
#define EMULATED static __attribute__((noinline))

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
EMULATED __m512 _mm512_cvtph_ps(__m256i halves) { return __builtin_convertvector(halves, __m512); }
EMULATED __m256i _mm512_cvtps_ph(__m512 floats, int) { return __builtin_convertvector(floats, __m256i); }
EMULATED __m512i _mm512_cvtepu16_epi32(__m256i halves) {
  typedef VECTOR(uint16_t, 32) UnsignedShorts;
  return __builtin_convertvector((UnsignedShorts)halves, __m512i);
}
EMULATED __m512i _mm512_cvtepi8_epi32(__m128i bytes) { return __builtin_convertvector(bytes, __m512i); }
EMULATED __m128i _mm512_cvtepi32_epi8(__m512i ints) { return __builtin_convertvector(ints, __m128i); }
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 64; ++i) sums[i / 4] += ((UnsignedBytes)a)[i] * ((SignedBytes)b)[i];
  return sums;
}
EMULATED __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 32; ++i) sums[i / 2] += ((Shorts)a)[i] * ((Shorts)b)[i];
  return sums;
}
