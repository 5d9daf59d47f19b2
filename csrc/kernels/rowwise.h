// The steps between a layer's products. PyTorch has them, but its last bits depend on where in the batch
// a row lies.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

template <class Body>
STAPES_INLINE void for_each_row(int64_t rows, const Body& body) {
  constexpr int64_t kTaskRows = 16;
  parallel_for(ceil_div(rows, kTaskRows), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < at_most((task + 1) * kTaskRows, rows); ++row) body(row);
  });
}

void gated_silu(Input x, Output out) {
  for_each_row(x.rows, [&](int64_t row) {
    for (int64_t column = 0; column < out.columns; column += kLanes) {
      const int64_t count = out.columns - column;
      const Floats gate = load_some(row_of(x, row) + column, count);
      const Floats up = load_some(row_of(x, row) + out.columns + column, count);
      store_some(row_of(out, row) + column, gate * sigmoid(gate) * up, count);
    }
  });
}

void rotate_heads(Input x, Input turns, const float* norm_weight, float epsilon, Output out) {
  const int64_t size = turns.columns, half = size / 2;
  for_each_row(x.rows, [&](int64_t row) {
    for (int64_t head = 0; head < x.columns; head += size) {
      const float* from = row_of(x, row) + head;
      float gain = 1;
      if (norm_weight) {
        Floats squares = {};
        for (int64_t i = 0; i < size; i += kLanes)
          squares = multiply_add(load(from + i), load(from + i), squares);
        gain = 1 / __builtin_sqrtf(sum_lanes(squares)[0] / size + epsilon);
      }
      for (int64_t i = 0; i < half; i += kLanes) {
        const auto read = [&](const float* values, int64_t start) {
          return load_some(values + start + i, half - i);
        };
        Floats low = read(from, 0), high = read(from, half);
        if (norm_weight) {
          low = low * gain * read(norm_weight, 0);
          high = high * gain * read(norm_weight, half);
        }
        const Floats cosine = read(row_of(turns, row), 0), sine = read(row_of(turns, row), half);
        store_some(row_of(out, row) + head + i, multiply_add(low, cosine, -high * sine), half - i);
        store_some(row_of(out, row) + head + half + i, multiply_add(high, cosine, low * sine), half - i);
      }
    }
  });
}

void depthwise(Input x, Input taps, Output out) {
  const int64_t reach = taps.rows / 2;
  for_each_row(x.rows, [&](int64_t row) {
    for (int64_t column = 0; column < x.columns; column += kLanes) {
      const int64_t count = x.columns - column;
      Floats sum = {};
      for (int64_t near = at_least(row - reach, 0); near < at_most(row + reach + 1, x.rows); ++near)
        sum = multiply_add(load_some(row_of(taps, near - row + reach) + column, count),
                           load_some(row_of(x, near) + column, count), sum);
      store_some(row_of(out, row) + column, sum, count);
    }
  });
}

}  // namespace
}  // namespace stapes
