// Convolutions of any shape, as products whose input rows are looked up in a table. Nothing is padded or
// copied, and each output is summed in a fixed order.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

// Narrower than the tile of float_linear, since these layers have as few as 32 outputs.
constexpr int kConvolutionRows = STAPES_REGISTERS == 16 ? 6 : 8, kConvolutionPanel = 2 * kLanes;

void convolution_tile(const Input& x, const float* zeros, const Matrix<const int64_t>& sources, int64_t row,
                      int64_t column, const float* panel, const float* bias, bool relu, const Input& residual,
                      const Output& out) {
  const int64_t rows = at_most(out.rows - row, kConvolutionRows);
  Floats sums[kConvolutionRows][2] = {};
  for (int64_t tap = 0; tap < sources.columns; ++tap) {
    const float* from[kConvolutionRows];
    STAPES_UNROLL
    for (int r = 0; r < kConvolutionRows; ++r) {
      const int64_t source = r < rows ? row_of(sources, row + r)[tap] : -1;
      from[r] = uint64_t(source) < uint64_t(x.rows) ? row_of(x, source) : zeros;
    }
    STAPES_UNROLL_BY(4)
    for (int64_t i = 0; i < x.columns; ++i, panel += kConvolutionPanel) {
      const Floats left = load(panel), right = load(panel + kLanes);
      STAPES_UNROLL
      for (int r = 0; r < kConvolutionRows; ++r) {
        const Floats scalar = splat(from[r][i]);
        sums[r][0] = multiply_add(scalar, left, sums[r][0]);
        sums[r][1] = multiply_add(scalar, right, sums[r][1]);
      }
    }
  }
  STAPES_UNROLL
  for (int r = 0; r < kConvolutionRows; ++r) {
    STAPES_UNROLL
    for (int v = 0; v < 2; ++v) {
      const int64_t first = column + v * kLanes, count = out.columns - first;
      if (r >= rows || count <= 0) continue;
      Floats sum = sums[r][v] + load_some(bias + first, count);
      if (residual.data) sum += load_some(row_of(residual, row + r) + first, count);
      store_some(row_of(out, row + r) + first, relu ? larger(Floats{}, sum) : sum, count);
    }
  }
}

void convolution(Input x, Matrix<const int64_t> sources, const float* packed, const float* bias, bool relu,
                 Input residual, Output out) {
  constexpr int64_t kTaskRows = 8 * kConvolutionRows;
  parallel_for(ceil_div(out.rows, kTaskRows), [&](int64_t task) {
    const size_t bytes = sizeof(float) * x.columns;
    const auto* zeros = static_cast<float*>(std::memset(scratch(Lifetime::task, bytes), 0, bytes));
    const int64_t end = at_most((task + 1) * kTaskRows, out.rows);
    for (int64_t column = 0; column < out.columns; column += kConvolutionPanel)
      for (int64_t row = task * kTaskRows; row < end; row += kConvolutionRows)
        convolution_tile(x, zeros, sources, row, column, packed + column * sources.columns * x.columns, bias,
                         relu, residual, out);
  });
}

}  // namespace
}  // namespace stapes
