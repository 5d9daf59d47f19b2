// The recurrent layer of the speech detector.
#pragma once

#include "float_linear.h"

namespace stapes {
namespace {

STAPES_INLINE Floats sigmoid(Floats x) {
  const Floats decay = power_of_two(-magnitude(x) * kLog2E);
  return (x < 0 ? decay : splat(1.0f)) / (decay + 1.0f);
}

STAPES_INLINE Floats tanh(Floats x) { return sigmoid(x + x) * 2.0f - 1.0f; }

void lstm(Input gates, const float* packed, Output state, Output out) {
  const int64_t width = out.columns;
  float *hidden = row_of(state, 0), *cell = row_of(state, 1);
  auto* sums = static_cast<float*>(scratch(Lifetime::task, sizeof(float) * gates.columns));
  for (int64_t step = 0; step < gates.rows; ++step) {
    const Epilogue add_input{row_of(gates, step), Activation::none, {}};
    float_rows<1>({hidden, 1, width, width}, 0, packed, 0, gates.columns, add_input,
                  {sums, 1, gates.columns, gates.columns});
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats added = sigmoid(load(sums + i)) * tanh(load(sums + 2 * width + i));
      const Floats kept = multiply_add(sigmoid(load(sums + width + i)), load(cell + i), added);
      const Floats shown = sigmoid(load(sums + 3 * width + i)) * tanh(kept);
      store(cell + i, kept);
      store(hidden + i, shown);
      store(row_of(out, step) + i, shown);
    }
  }
}

}  // namespace
}  // namespace stapes
