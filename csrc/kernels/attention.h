// Full attention within packed sequences, in blocks with a running softmax.
//
// Each vector lane is one query. Keys and values are then only ever broadcast, so they need no
// transposing, and the softmax needs no sum across lanes.
#pragma once

#include "float_linear.h"

namespace stapes {
namespace {

// Keys whose scores stay in the first-level cache together.
constexpr int64_t kKeyBlock = 64;

// One head of one sequence, copied so that its rows adjoin, and the working memory for a panel of queries.
struct Head {
  int64_t length, size;
  float *keys, *values, *bias;         // padded to whole tiles with keys that have no weight
  float *queries, *scores, *results;   // [size or kKeyBlock][kFloatPanel]
};

inline Head gather_head(const Input& k, const Input& v, const float* key_bias, int64_t first_row, int64_t length,
                        int64_t column, int64_t size) {
  const int64_t padded = round_up(length, 16);
  Head head{length, size, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr};
  head.keys = static_cast<float*>(
      scratch(Lifetime::task, sizeof(float) * (padded * (2 * size + 1) + (2 * size + kKeyBlock) * kFloatPanel)));
  head.values = head.keys + padded * size;
  head.bias = head.values + padded * size;
  head.queries = head.bias + padded;
  head.results = head.queries + size * kFloatPanel;
  head.scores = head.results + size * kFloatPanel;
  for (int64_t i = 0; i < length; ++i) {
    for (int64_t d = 0; d < size; d += kLanes) {
      store(head.keys + i * size + d, load(row_of(k, first_row + i) + column + d));
      store(head.values + i * size + d, load(row_of(v, first_row + i) + column + d));
    }
    head.bias[i] = key_bias ? key_bias[first_row + i] * kLog2E : 0;
  }
  std::memset(head.keys + length * size, 0, sizeof(float) * (padded - length) * size);
  for (int64_t i = length; i < padded; ++i) head.bias[i] = -kInfinity;
  return head;
}

// Scores the panel against `count` keys, in base 2, and raises `peak` to the highest.
__attribute__((noinline)) void score_keys(const Head head, int64_t first, int64_t count, Floats* peak) {
  for (int64_t key = 0; key < count; key += kFloatRows) {
    Floats sums[kFloatRows][kFloatVectors];
    STAPES_UNROLL
    for (int r = 0; r < kFloatRows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) sums[r][v] = splat(head.bias[first + key + r]);
    }
    accumulate_tile(head.keys + (first + key) * head.size, head.size, 1, head.queries, head.size, sums);
    STAPES_UNROLL
    for (int v = 0; v < kFloatVectors; ++v) {
      Floats highest = peak[v];
      STAPES_UNROLL
      for (int r = 0; r < kFloatRows; ++r) {
        store(head.scores + (key + r) * kFloatPanel + v * kLanes, sums[r][v]);
        highest = larger(highest, sums[r][v]);
      }
      peak[v] = highest;
    }
  }
}

// results = results * decay + the block's values, weighted by its scores.
__attribute__((noinline)) void add_values(const Head head, int64_t first, int64_t count, const Floats* decay) {
  for (int64_t d = 0; d < head.size; d += kFloatRows) {
    float* results = head.results + d * kFloatPanel;
    Floats sums[kFloatRows][kFloatVectors];
    STAPES_UNROLL
    for (int r = 0; r < kFloatRows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) sums[r][v] = load(results + r * kFloatPanel + v * kLanes) * decay[v];
    }
    accumulate_tile(head.values + first * head.size + d, 1, head.size, head.scores, count, sums);
    STAPES_UNROLL
    for (int r = 0; r < kFloatRows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) store(results + r * kFloatPanel + v * kLanes, sums[r][v]);
    }
  }
}

inline void attend_panel(const Head& head, const Input& q, const Output& out, int64_t first_row, int64_t rows,
                         int64_t column) {
  const float scale = kLog2E / __builtin_sqrtf(float(head.size));
  for (int64_t i = 0; i < kFloatPanel; ++i) {
    const float* query = row_of(q, first_row + at_most(i, rows - 1)) + column;
    for (int64_t d = 0; d < head.size; ++d) head.queries[d * kFloatPanel + i] = query[d] * scale;
  }
  std::memset(head.results, 0, sizeof(float) * head.size * kFloatPanel);

  Floats peak[kFloatVectors], total[kFloatVectors] = {};
  for (Floats& lanes : peak) lanes = splat(-kInfinity);
  for (int64_t first = 0; first < head.length; first += kKeyBlock) {
    const int64_t count = at_most(head.length - first, kKeyBlock);
    Floats decay[kFloatVectors];
    for (int v = 0; v < kFloatVectors; ++v) decay[v] = peak[v];
    score_keys(head, first, count, peak);
    for (int v = 0; v < kFloatVectors; ++v) {
      const Floats highest = peak[v];
      decay[v] = power_of_two(decay[v] - highest);
      Floats sum = {};
      _Pragma("GCC unroll 4")
      for (int64_t key = 0; key < count; ++key) {
        float* score = head.scores + key * kFloatPanel + v * kLanes;
        const Floats weight = power_of_two(load(score) - highest);
        store(score, weight);
        sum += weight;
      }
      total[v] = multiply_add(total[v], decay[v], sum);
    }
    add_values(head, first, count, decay);
  }

  for (int64_t i = 0; i < rows; ++i) {
    float* result = row_of(out, first_row + i) + column;
    const float share = 1 / total[i / kLanes][i % kLanes];
    for (int64_t d = 0; d < head.size; ++d) result[d] = head.results[d * kFloatPanel + i] * share;
  }
}

void attention(Input q, Input k, Input v, const int64_t* offsets, int64_t sequences, const float* key_bias,
               int64_t head_size, Output out) {
  const int64_t heads = q.columns / head_size;
  // Each part copies the head again, so split the queries only as far as the threads need.
  const int64_t parts = ceil_div(4 * thread_count(), sequences * heads);
  parallel_for(sequences * heads * parts, [&](int64_t task) {
    const int64_t part = task % parts, column = task / parts % heads * head_size, sequence = task / parts / heads;
    const int64_t start = offsets[sequence], length = offsets[sequence + 1] - start;
    const int64_t panels = ceil_div(length, kFloatPanel);
    const int64_t first = panels * part / parts, end = panels * (part + 1) / parts;
    if (first == end) return;
    const Head head = gather_head(k, v, key_bias, start, length, column, head_size);
    for (int64_t row = first * kFloatPanel; row < end * kFloatPanel; row += kFloatPanel)
      attend_panel(head, q, out, start + row, at_most(length - row, kFloatPanel), column);
  });
}

}  // namespace
}  // namespace stapes
