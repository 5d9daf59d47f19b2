// The recurrent layers of the speech detector and of a transducer.
#pragma once

#include "float_linear.h"

namespace stapes {
namespace {

STAPES_INLINE Floats tanh(Floats x) { return sigmoid(x + x) * 2.0f - 1.0f; }

// `gates` are the input, forget, cell and output gates, each of `width`. The two cells may be the same.
STAPES_INLINE void step_cell(const float* gates, int64_t width, const float* cell, float* hidden,
                             float* new_cell) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats added = sigmoid(load(gates + i)) * tanh(load(gates + 2 * width + i));
    const Floats kept = multiply_add(sigmoid(load(gates + width + i)), load(cell + i), added);
    store(new_cell + i, kept);
    store(hidden + i, sigmoid(load(gates + 3 * width + i)) * tanh(kept));
  }
}

void lstm_cell(Input gates, Input cell, Output out) {
  for (int64_t row = 0; row < gates.rows; ++row)
    step_cell(row_of(gates, row), cell.columns, row_of(cell, row), row_of(out, row),
              row_of(out, row) + cell.columns);
}

void lstm(Input gates, const float* packed, Output state, Output out) {
  const int64_t width = out.columns;
  float *hidden = row_of(state, 0), *cell = row_of(state, 1);
  auto* sums = static_cast<float*>(scratch(Lifetime::task, sizeof(float) * gates.columns));
  for (int64_t step = 0; step < gates.rows; ++step) {
    const Epilogue add_input{row_of(gates, step), Activation::none, {}};
    float_rows<1>({hidden, 1, width, width}, 0, packed, 0, gates.columns, add_input,
                  {sums, 1, gates.columns, gates.columns});
    step_cell(sums, width, cell, hidden, cell);
    std::memcpy(row_of(out, step), hidden, sizeof(float) * width);
  }
}

}  // namespace
}  // namespace stapes
