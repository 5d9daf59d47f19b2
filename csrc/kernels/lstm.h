// The recurrent layers of the speech detector, of a transducer and of the speaker segmentation.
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

// A task takes one direction of a few sequences, which then share each reading of its weights.
void bidirectional_lstm(Input gates, const float* packed, int64_t steps, Output out) {
  const int64_t width = out.columns / 2, sequences = out.rows / steps;
  parallel_for(2 * ceil_div(sequences, kFloatRows), [&](int64_t task) {
    const int64_t backward = task % 2, first = task / 2 * kFloatRows;
    const int64_t count = at_most(sequences - first, kFloatRows);
    const float* weights = packed + backward * round_up(4 * width, kFloatPanel) * width;
    const size_t bytes = sizeof(float) * count * 6 * width;
    auto* hidden = static_cast<float*>(std::memset(scratch(Lifetime::task, bytes), 0, bytes));
    float *cells = hidden + count * width, *sums = cells + count * width;
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t row = first * steps + (backward ? steps - 1 - step : step);
      const Input inputs{row_of(gates, row) + backward * 4 * width, count, 4 * width, steps * gates.stride};
      with_count<kFloatRows>(count, [&](auto rows) {
        float_rows<decltype(rows)::value>({hidden, count, width, width}, 0, weights, 0, 4 * width,
                                          {nullptr, Activation::none, inputs},
                                          {sums, count, 4 * width, 4 * width});
      });
      for (int64_t i = 0; i < count; ++i) {
        step_cell(sums + i * 4 * width, width, cells + i * width, hidden + i * width, cells + i * width);
        std::memcpy(row_of(out, row + i * steps) + backward * width, hidden + i * width, 4 * width);
      }
    }
  });
}

}  // namespace
}  // namespace stapes
