#include <immintrin.h>

#define STAPES_LANES 8
#define STAPES_REGISTERS 16
#include "../kernels/all.h"
#include "../kernels/attention_int16.h"

namespace stapes {
namespace {

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
Bits widen(Halves halves) { return (Bits)_mm256_cvtepu16_epi32((__m128i)halves); }
Floats from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
Halves to_float16(Floats floats) { return (Halves)_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT); }

Ints load_int8(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

void store_int8(int8_t* to, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

void add_pair_products(Ints& sums, Ints a, Ints b) {
  sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  sums = (Ints)_mm256_add_epi16((__m256i)sums,
                                _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes));
  asm("" : "+x"(sums));  // Or GCC regroups the sums, and then spills registers.
}

Ints whole_sums(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

// The usual AVX2 product widens after every multiply, which takes a second multiply. Here a whole chunk is
// summed in 16 bits and widened once. That is exact: the quantiser's limits keep vpmaddubsw from saturating
// and keep each lane's true sum within 16 bits, so wrapping along the way does no harm.
struct Tile {
  static constexpr int kRows = 6, kVectors = 2, kMostPanels = 4;
  static constexpr bool kUnsignedWeights = true;

  template <int Rows, int Panels>
  static STAPES_INLINE void multiply(const int8_t* x, const Correction* corrections, const int8_t* panel,
                                     int64_t chunks, Lookahead ahead, Ints (&sums)[Rows][Panels * kVectors]) {
    constexpr int kAll = Panels * kVectors;
    const int64_t panel_bytes = chunks * kChunk * kVectors * kLanes;
    // In memory, because there are too few registers for both kinds of sum.
    volatile Ints wide[Rows][kAll];
    for (int r = 0; r < Rows; ++r)
      for (int v = 0; v < kAll; ++v) wide[r][v] = Ints{};
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk, corrections += kRows) {
      __m256i narrow[Rows][kAll];
      STAPES_UNROLL
      for (int r = 0; r < Rows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kAll; ++v) narrow[r][v] = _mm256_set1_epi32(load<int32_t>(corrections[r].lanes));
      }
      STAPES_UNROLL_BY(4)
      for (int column = 0; column < kChunk; column += 4, panel += 64) {
        if constexpr (Panels == 1) ahead.fetch();
        STAPES_UNROLL
        for (int p = 0; p < Panels; ++p) {
          const __m256i left = load<__m256i>(panel + p * panel_bytes);
          const __m256i right = load<__m256i>(panel + p * panel_bytes + 32);
          STAPES_UNROLL
          for (int r = 0; r < Rows; ++r) {
            __m256i four = _mm256_set1_epi32(load<int32_t>(x + r * kChunk + column)), product;
            // Spelled out, because GCC regroups the intrinsics and then spills registers.
            asm volatile("vpmaddubsw %2, %4, %3; vpmaddubsw %2, %5, %2; vpaddw %3, %0, %0; vpaddw %2, %1, %1"
                         : "+x"(narrow[r][2 * p]), "+x"(narrow[r][2 * p + 1]), "+x"(four), "=&x"(product)
                         : "x"(left), "x"(right));
          }
        }
      }
      STAPES_UNROLL
      for (int r = 0; r < Rows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kAll; ++v) wide[r][v] = wide[r][v] + whole_sums((Ints)narrow[r][v]);
      }
    }
    for (int r = 0; r < Rows; ++r)
      for (int v = 0; v < kAll; ++v) sums[r][v] = wide[r][v];
  }
};

}  // namespace

extern const Kernels avx2_kernels;
constexpr Kernels avx2_kernels = make_kernels<Tile>("avx2", attention_int16, attention_int8);

}  // namespace stapes
