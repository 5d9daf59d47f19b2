// For any CPU: only the compiler's generic vectors.
#define STAPES_LANES 4
#define STAPES_REGISTERS 16
#include "../kernels/all.h"

namespace stapes {
namespace {

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

Bits widen(Halves halves) { return __builtin_convertvector(halves, Bits); }

Floats from_float16(Halves halves) {
  const Bits bits = widen(halves), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const Bits subnormal = (Bits)(to_floats((Ints)size) * 0x1p-24f);
  return (Floats)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

Halves to_float16(Floats floats) {
  const Floats size = magnitude(floats);
  const Bits bits = (Bits)size;
  const Bits normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  Bits halves = size < 0x1p-14f ? (Bits)round_to_ints(size * 0x1p24f) : normal;
  halves = size >= 65520.0f ? Bits{} + 0x7c00 : halves;
  halves = size == size ? halves : Bits{} + 0x7e00;
  return __builtin_convertvector(halves | ((Bits)floats >> 16 & 0x8000), Halves);
}

Ints load_int8(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

void store_int8(int8_t* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = int8_t(values[lane]);
}

// Sums a chunk in 16 bits, which the quantiser's limits allow and which every vector unit has.
struct Tile {
  static constexpr int kRows = 4, kVectors = 1, kMostPanels = 1;
  static constexpr bool kUnsignedWeights = false;

  typedef int16_t Shorts __attribute__((vector_size(16)));
  typedef uint16_t Wrapping __attribute__((vector_size(16)));
  static STAPES_INLINE Shorts low_bytes(Shorts pairs) { return (Shorts)((Wrapping)pairs << 8) >> 8; }

  template <int Rows, int Panels>
  static STAPES_INLINE void multiply(const int8_t* x, const Correction*, const int8_t* panel, int64_t chunks,
                                     Lookahead, Ints (&sums)[Rows][kVectors]) {
    std::memset(sums, 0, sizeof sums);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk) {
      Shorts narrow[Rows] = {};
      STAPES_UNROLL_BY(1)
      for (int column = 0; column < kChunk; column += 4, panel += 16) {
        const Shorts weights = load<Shorts>(panel);
        STAPES_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Shorts four = (Shorts)(Ints{} + load<int32_t>(x + r * kChunk + column));
          narrow[r] += low_bytes(weights) * low_bytes(four) + (weights >> 8) * (four >> 8);
        }
      }
      for (int r = 0; r < Rows; ++r)
        sums[r][0] += ((Ints)((Bits)narrow[r] << 16) >> 16) + ((Ints)narrow[r] >> 16);
    }
  }
};

}  // namespace

extern const Kernels portable_kernels;
constexpr Kernels portable_kernels = make_kernels<Tile>("portable");

}  // namespace stapes
