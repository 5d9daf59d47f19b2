// Attention with relative positions, as in a Conformer.
//
// Each vector lane is one key. A query's scores for the positions then line up with its scores for the keys
// after a plain shift, which is only an unaligned load.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

// The register tile: 12 sums where there are 16 vector registers, 24 where there are 32.
constexpr int kQueryRows = 6, kKeyVectors = STAPES_REGISTERS / 8;

template <int Vectors>
STAPES_INLINE void multiply_tile(const float* left, int64_t left_stride, const float* right,
                                 int64_t right_stride, int64_t steps, float* out, int64_t out_stride) {
  Floats sums[kQueryRows][Vectors] = {};
  STAPES_UNROLL_BY(2)
  for (int64_t i = 0; i < steps; ++i, right += right_stride) {
    Floats vectors[Vectors];
    STAPES_UNROLL
    for (int v = 0; v < Vectors; ++v) vectors[v] = load(right + v * kLanes);
    STAPES_UNROLL
    for (int r = 0; r < kQueryRows; ++r) {
      const Floats scalar = splat(left[r * left_stride + i]);
      STAPES_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(scalar, vectors[v], sums[r][v]);
    }
  }
  STAPES_UNROLL
  for (int r = 0; r < kQueryRows; ++r) {
    STAPES_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

// out = left @ right, for kQueryRows rows and `columns` rounded up to whole vectors.
__attribute__((noinline)) void multiply_rows(const float* left, int64_t left_stride, const float* right,
                                             int64_t right_stride, int64_t steps, int64_t columns,
                                             float* out, int64_t out_stride) {
  for (int64_t column = 0; column < columns; column += kKeyVectors * kLanes)
    with_count<kKeyVectors>(ceil_div(columns - column, kLanes), [&](auto vectors) {
      multiply_tile<decltype(vectors)::value>(left, left_stride, right + column, right_stride, steps,
                                              out + column, out_stride);
    });
}

// Adds the positions' scores to the keys', turns them into weights in place, and returns the weights' sum.
inline float weigh_row(float* scores, const float* position_scores, int64_t length) {
  Floats peaks = splat(-kInfinity), totals = {};
  for (int64_t key = 0; key < length; key += kLanes) {
    Floats sum = load(scores + key) + load(position_scores + key);
    sum = lane_numbers() < int32_t(length - key) ? sum : splat(-kInfinity);
    store(scores + key, sum);
    peaks = larger(peaks, sum);
  }
  const float peak = largest_lane(peaks);
  for (int64_t key = 0; key < length; key += kLanes) {
    const Floats weights = power_of_two(load(scores + key) - peak);
    store(scores + key, weights);
    totals += weights;
  }
  return sum_lanes(totals)[0];
}

// One head of one sequence. `positions` has a row for each column of the head.
void attend_relatively(const Input q, const Input k, const Input v, const Input positions,
                       const float* position_bias, int64_t first_row, int64_t end_row, const Output out) {
  const int64_t length = k.rows, size = k.columns, padded = round_up(length, kLanes);
  // An odd number of cache lines, so that a column's values do not all fall in the same set of the cache.
  const int64_t stride = 16 * ((ceil_div(length, 16) + 2) | 1);
  auto* keys = static_cast<float*>(scratch(
      Lifetime::task, sizeof(float) * (size * stride + length * size + kQueryRows * (3 * size + 2 * stride))));
  float *values = keys + size * stride, *queries = values + length * size;
  float *moved_queries = queries + kQueryRows * size, *results = moved_queries + kQueryRows * size;
  float *scores = results + kQueryRows * size, *position_scores = scores + kQueryRows * stride;

  for (int64_t key = 0; key < padded; key += kLanes)
    for (int64_t d = 0; d < size; d += kLanes)
      transpose([&](int i) { return load(row_of(k, at_most(key + i, length - 1)) + d); },
                [&](int j, Floats x) { store(keys + (d + j) * stride + key, x); });
  for (int64_t key = 0; key < length; ++key) std::memcpy(values + key * size, row_of(v, key), 4 * size);

  const float scale = kLog2E / __builtin_sqrtf(float(size));
  for (int64_t row = first_row; row < end_row; row += kQueryRows) {
    for (int r = 0; r < kQueryRows; ++r) {
      for (int64_t d = 0; d < size; d += kLanes) {
        const Floats query = load(row_of(q, at_most(row + r, length - 1)) + d);
        store(queries + r * size + d, query * scale);
        store(moved_queries + r * size + d, (query + load(position_bias + d)) * scale);
      }
    }
    // The tile's last query needs the earliest column, and each query before it begins one later.
    const float* earliest = positions.data + positions.columns / 2 - (row + kQueryRows - 1);
    multiply_rows(queries, size, keys, stride, size, length, scores, stride);
    multiply_rows(moved_queries, size, earliest, positions.stride, size, length + kQueryRows - 1,
                  position_scores, stride);
    float totals[kQueryRows];
    for (int r = 0; r < kQueryRows; ++r)
      totals[r] = weigh_row(scores + r * stride, position_scores + r * stride + kQueryRows - 1 - r, length);
    multiply_rows(scores, stride, values, size, length, size, results, size);
    for (int64_t r = 0; r < at_most(end_row - row, kQueryRows); ++r)
      for (int64_t d = 0; d < size; d += kLanes)
        store(row_of(out, row + r) + d, load(results + r * size + d) * (1 / totals[r]));
  }
}

void relative_attention(Input q, Input k, Input v, Input positions, const float* position_bias,
                        const int64_t* offsets, int64_t sequences, int64_t head_size, Output out) {
  const int64_t heads = q.columns / head_size;
  // Each part copies the head again, so split the queries only as far as the threads need.
  const int64_t parts = ceil_div(3 * thread_count(), sequences * heads);
  // A head's sequences follow each other, so that its positions stay in the cache.
  parallel_for(heads * sequences * parts, [&](int64_t task) {
    const int64_t part = task % parts, sequence = task / parts % sequences;
    const int64_t column = task / parts / sequences * head_size;
    const int64_t start = offsets[sequence], length = offsets[sequence + 1] - start;
    const int64_t tiles = ceil_div(length, kQueryRows);
    const int64_t first = tiles * part / parts * kQueryRows;
    const int64_t end = at_most(tiles * (part + 1) / parts * kQueryRows, length);
    if (first >= end) return;
    const auto own = [&](auto matrix) {
      return decltype(matrix){row_of(matrix, start) + column, length, head_size, matrix.stride};
    };
    const Input own_positions{row_of(positions, column), head_size, positions.columns, positions.stride};
    attend_relatively(own(q), own(k), own(v), own_positions, position_bias + column, first, end, own(out));
  });
}

}  // namespace
}  // namespace stapes
