// Float rows into int8, with one scale per row. ops/quantize.py is the plain twin and gives the reasons
// for the rotation and for the three limits on the scale.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

// Columns over which a kernel may sum products in 16 bits: in two lanes, which take turns at pairs.
constexpr int kChunk = 64;
constexpr float kLargestValue = 127.0f;
constexpr float kLargestLaneNorm = 178.0f;

// The Hadamard stages that stay within one vector.
template <int Distance = 1>
STAPES_INLINE Floats rotate_lanes(Floats x) {
  if constexpr (Distance < kLanes) {
    const Floats sign = (lane_numbers() & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
    return rotate_lanes<2 * Distance>(multiply_add(x, sign, swap_lanes<Distance>(x)));
  } else {
    return x;
  }
}

template <int Vectors>
STAPES_INLINE void rotate_vectors(Floats (&block)[Vectors]) {
  STAPES_UNROLL
  for (int distance = 1; distance < Vectors; distance *= 2) {
    STAPES_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      if (i & distance) continue;
      const Floats low = block[i], high = block[i | distance];
      block[i] = low + high;
      block[i | distance] = low - high;
    }
  }
}

// Sums term(column) over a padded row. Four running sums hide the latency of addition.
template <class Term>
STAPES_INLINE float sum_row(int64_t padded, const Term& term) {
  Floats sums[4] = {};
  for (int64_t column = 0; column < padded; column += 4 * kLanes) {
    STAPES_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(column + i * kLanes);
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

// Applies the prologue and the rotation, writes the padded row to `rotated` and returns its scale.
template <bool LimitPairs, bool Ragged>
inline float rotate_row(const float* x, int64_t columns, const Prologue& prologue, float* rotated) {
  const int64_t padded = round_up(columns, kRotationBlock);
  const auto read = [&](const float* from, int64_t column) {
    if constexpr (Ragged)
      return column < columns ? load_some(from + column, columns - column) : Floats{};
    else
      return load(from + column);
  };

  float mean = 0, gain = 1;
  if (prologue.normalize) {
    if (prologue.centre) mean = sum_row(padded, [&](int64_t column) { return read(x, column); }) / columns;
    const float squares = sum_row(padded, [&](int64_t column) {
      Floats centred = read(x, column) - mean;
      if constexpr (Ragged) centred = lane_numbers() < int32_t(columns - column) ? centred : Floats{};
      return centred * centred;
    });
    gain = 1 / __builtin_sqrtf(squares / columns + prologue.epsilon);
  }

  constexpr int kVectors = kRotationBlock / kLanes, kChunkVectors = kChunk / kLanes;
  Floats peak = {}, peak_squares = {}, poison = {};
  for (int64_t start = 0; start < padded; start += kRotationBlock) {
    prefetch_span<kRotationBlock>(x, columns + start);  // Most likely the next row.
    Floats block[kVectors];
    STAPES_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int64_t column = start + i * kLanes;
      Floats value = read(x, column);
      if (prologue.normalize) value = (value - mean) * gain;
      value *= read(prologue.channel_scale, column);
      block[i] = rotate_lanes(value);
    }
    rotate_vectors(block);
    STAPES_UNROLL
    for (int first = 0; first < kVectors; first += kChunkVectors) {
      Floats squares = {}, chunk_peak = {};
      STAPES_UNROLL
      for (int i = first; i < first + kChunkVectors; ++i) {
        store(rotated + start + i * kLanes, block[i]);
        squares = multiply_add(block[i], block[i], squares);
        Floats size = magnitude(block[i]);
        if constexpr (LimitPairs) size = larger(size, magnitude(block[i] + swap_lanes<1>(block[i])));
        chunk_peak = larger(chunk_peak, size);
      }
      peak = larger(peak, chunk_peak);
      peak_squares = larger(peak_squares, sum_lanes<4>(squares + swap_lanes<1>(squares)));
      poison += squares * 0.0f;
    }
  }
  const float by_value = largest_lane(peak) / kLargestValue;
  const float by_norm = __builtin_sqrtf(largest_lane(peak_squares)) / kLargestLaneNorm;
  const float scale = by_value > by_norm ? by_value : by_norm;
  // A non-finite input makes the scale NaN, so that it shows in the output instead of passing as a number.
  return (scale > 1e-15f ? scale : 1e-15f) + sum_lanes(poison)[0];
}

// Quantises one row. Its chunks go to `out`, `chunk_stride` bytes apart, and each chunk's two lane sums
// go to on_chunk(chunk, first, second). Returns the scale.
template <bool LimitPairs, class OnChunk>
inline float quantize_row(const float* x, int64_t columns, const Prologue& prologue, int8_t* out,
                          int64_t chunk_stride, const OnChunk& on_chunk) {
  const int64_t padded = round_up(columns, kRotationBlock);
  auto* rotated = static_cast<float*>(scratch(Lifetime::task, padded * sizeof(float)));
  const float scale = padded == columns ? rotate_row<LimitPairs, false>(x, columns, prologue, rotated)
                                        : rotate_row<LimitPairs, true>(x, columns, prologue, rotated);
  if (scale != scale) std::memset(rotated, 0, padded * sizeof(float));
  const float inverse = scale == scale ? 1 / scale : 0;
  for (int64_t chunk = 0; chunk < padded / kChunk; ++chunk) {
    Ints sums = {};
    STAPES_UNROLL
    for (int i = 0; i < kChunk; i += kLanes) {
      const Ints values = round_to_ints(load(rotated + chunk * kChunk + i) * inverse);
      store_int8(out + chunk * chunk_stride + i, values);
      sums += values;
    }
    sums = sum_lanes<4>(sums + swap_lanes<1>(sums));
    on_chunk(chunk, sums[0], sums[2]);
  }
  return scale;
}

template <bool LimitPairs>
void quantize_matrix(Input x, const Prologue& prologue, Matrix<int8_t> out, float* scales) {
  constexpr int64_t kTaskRows = 16;
  parallel_for(ceil_div(x.rows, kTaskRows), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < at_most((task + 1) * kTaskRows, x.rows); ++row)
      scales[row] = quantize_row<LimitPairs>(row_of(x, row), x.columns, prologue, row_of(out, row), kChunk,
                                             [](int64_t, int32_t, int32_t) {});
  });
}

void quantize_weight(Input weight, const float* channel_scale, Matrix<int8_t> out, float* scales) {
  quantize_matrix<false>(weight, Prologue{false, 0, channel_scale}, out, scales);
  // Weights and activations are each rotated without normalising; this undoes both.
  for (int64_t row = 0; row < weight.rows; ++row) scales[row] /= kRotationBlock;
}

}  // namespace
}  // namespace stapes
