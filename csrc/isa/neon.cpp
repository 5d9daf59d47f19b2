#include <arm_neon.h>

#define STAPES_LANES 4
#define STAPES_REGISTERS 32
#include "../kernels/all.h"

namespace stapes {
namespace {

Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
Bits widen(Halves halves) { return (Bits)vmovl_u16((uint16x4_t)halves); }
Floats from_float16(Halves halves) { return (Floats)vcvt_f32_f16((float16x4_t)halves); }
Halves to_float16(Floats floats) { return (Halves)vcvt_f16_f32((float32x4_t)floats); }

Ints load_int8(const int8_t* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from))))));
}

void store_int8(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)values);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

struct Tile {
  static constexpr int kRows = 4, kVectors = 4, kMostPanels = 1;
  static constexpr bool kUnsignedWeights = false;

  // Each register of `rows` holds 16 columns, and Quarter picks four of them.
  template <int Quarter, int Rows>
  static STAPES_INLINE void step(const int8x16_t (&rows)[Rows], const int8_t*& panel,
                                 int32x4_t (&running)[Rows][kVectors]) {
    if constexpr (Rows < kRows) prefetch_weights(panel);
    STAPES_UNROLL
    for (int v = 0; v < kVectors; ++v, panel += 16) {
      const int8x16_t weights = vld1q_s8(panel);
      STAPES_UNROLL
      for (int r = 0; r < Rows; ++r)
        running[r][v] = vdotq_laneq_s32(running[r][v], weights, rows[r], Quarter);
    }
  }

  template <int Rows, int Panels>
  static STAPES_INLINE void multiply(const int8_t* x, const Correction*, const int8_t* panel, int64_t chunks,
                                     Lookahead, Ints (&sums)[Rows][kVectors]) {
    int32x4_t running[Rows][kVectors] = {};
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk) {
      STAPES_UNROLL_BY(1)
      for (int column = 0; column < kChunk; column += 16) {
        int8x16_t rows[Rows];
        STAPES_UNROLL
        for (int r = 0; r < Rows; ++r) rows[r] = vld1q_s8(x + r * kChunk + column);
        step<0>(rows, panel, running);
        step<1>(rows, panel, running);
        step<2>(rows, panel, running);
        step<3>(rows, panel, running);
      }
    }
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = (Ints)running[r][v];
    }
  }
};

}  // namespace

extern const Kernels neon_kernels;
constexpr Kernels neon_kernels = make_kernels<Tile>("neon");

}  // namespace stapes
