#include <immintrin.h>

#define STAPES_LANES 16
#define STAPES_REGISTERS 32
#include "../kernels/all.h"
#include "../kernels/attention_int16.h"

namespace stapes {
namespace {

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Bits widen(Halves halves) { return (Bits)_mm512_cvtepu16_epi32((__m256i)halves); }
Floats from_float16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
Halves to_float16(Floats floats) { return (Halves)_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT); }
Ints load_int8(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
void store_int8(int8_t* to, Ints values) { store(to, _mm512_cvtepi32_epi8((__m512i)values)); }

void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

Ints whole_sums(Ints sums) { return sums; }

void add_pair_products(Ints& sums, Ints a, Ints b) {
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

// Tall rather than wide, so that a step takes only 128 bytes of weights from the second-level cache.
struct Tile {
  static constexpr int kRows = 12, kVectors = 2, kMostPanels = 4;
  static constexpr bool kUnsignedWeights = true;

  template <int Rows, int Panels>
  static STAPES_INLINE void multiply(const int8_t* x, const Correction* corrections, const int8_t* panel,
                                     int64_t chunks, Lookahead ahead, Ints (&sums)[Rows][Panels * kVectors]) {
    constexpr int kAll = Panels * kVectors;
    const int64_t panel_bytes = chunks * kChunk * kVectors * kLanes;
    Ints running[Rows][kAll];
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kAll; ++v) running[r][v] = Ints{} + corrections[(chunks - 1) * kRows + r].total;
    }
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk) {
      STAPES_UNROLL_BY(1)
      for (int column = 0; column < kChunk; column += 4, panel += 64 * kVectors) {
        Ints weights[kAll];
        STAPES_UNROLL
        for (int v = 0; v < kAll; ++v) {
          if constexpr (Panels == 1) ahead.fetch();
          weights[v] = load<Ints>(panel + v / kVectors * panel_bytes + v % kVectors * 64);
        }
        STAPES_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Ints four = Ints{} + load<int32_t>(x + r * kChunk + column);
          STAPES_UNROLL
          for (int v = 0; v < kAll; ++v) add_byte_products(running[r][v], weights[v], four);
        }
      }
    }
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kAll; ++v) sums[r][v] = running[r][v];
    }
  }
};

}  // namespace

extern const Kernels avx512_kernels;
constexpr Kernels avx512_kernels = make_kernels<Tile>("avx512", attention_int16, attention_int8);

}  // namespace stapes
