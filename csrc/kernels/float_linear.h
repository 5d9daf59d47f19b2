// Float products. Every output is summed in column order, so it does not depend on rows beside it or on
// the thread count, which a BLAS does not promise.
#pragma once

#include "blocks.h"
#include "epilogue.h"
#include "storage.h"

namespace stapes {
namespace {

// The register tile: 12 sums where there are 16 vector registers, 24 where there are 32.
constexpr int kFloatRows = STAPES_REGISTERS / 4, kFloatVectors = 3, kFloatPanel = kFloatVectors * kLanes;

// sums[r] += the sum over i of scalars[r * row_stride + i * step_stride] * panel[i].
template <class Format = Float32, bool Prefetch = false, int Rows>
STAPES_INLINE void accumulate_tile(const float* scalars, int64_t row_stride, int64_t step_stride,
                                   const typename Format::Element* panel, int64_t steps,
                                   Floats (&sums)[Rows][kFloatVectors]) {
  STAPES_UNROLL_BY(2)
  for (int64_t i = 0; i < steps; ++i, scalars += step_stride, panel += kFloatPanel) {
    if constexpr (Prefetch) prefetch_weights(panel);
    Floats vectors[kFloatVectors];
    STAPES_UNROLL
    for (int v = 0; v < kFloatVectors; ++v) vectors[v] = Format::read(panel + v * kLanes);
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scalar = splat(scalars[r * row_stride]);
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) sums[r][v] = multiply_add(scalar, vectors[v], sums[r][v]);
    }
  }
}

// One tile of rows against the panels from `first_column` to `end_column`.
template <int Rows, class Format = Float32>
void float_rows(const Input x, int64_t row, const typename Format::Element* packed, int64_t first_column,
                int64_t end_column, const Epilogue epilogue, const Output out) {
  for (int64_t column = first_column; column < end_column; column += kFloatPanel) {
    Floats sums[Rows][kFloatVectors] = {};
    accumulate_tile<Format, true>(row_of(x, row), x.stride, 1, packed + column * x.columns, x.columns, sums);
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v)
        if (const int64_t first = column + v * kLanes; first < out.columns)
          finish(sums[r][v], epilogue, out, row + r, first, out.columns - first);
    }
  }
}

void float_linear(Input x, const void* packed, Storage storage, const Epilogue& epilogue, Output out) {
  with_storage(storage, [&](auto format) {
    using Format = decltype(format);
    const auto* weights = static_cast<const typename Format::Element*>(packed);
    for_each_block<kFloatRows, kFloatPanel>(out, x.columns * sizeof *weights,
                                            [&](int64_t row, int64_t first_column, int64_t end_column) {
                                              with_count<kFloatRows>(x.rows - row, [&](auto rows) {
                                                float_rows<decltype(rows)::value, Format>(
                                                    x, row, weights, first_column, end_column, epilogue, out);
                                              });
                                            });
  });
}

void serial_float_linear(Input x, const float* packed, const Epilogue& epilogue, Output out) {
  for (int64_t row = 0; row < x.rows; row += kFloatRows)
    with_count<kFloatRows>(x.rows - row, [&](auto rows) {
      float_rows<decltype(rows)::value>(x, row, packed, 0, out.columns, epilogue, out);
    });
}

}  // namespace
}  // namespace stapes
