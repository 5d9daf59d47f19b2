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

// `panel` is [head size][Vectors]. Lanes past `rows` repeat the last query.
template <int Vectors>
void read_queries(const Input& q, int64_t first_row, int64_t rows, float scale, Floats* panel) {
  for (int v = 0; v < Vectors; ++v)
    for (int64_t d = 0; d < q.columns; d += kLanes)
      transpose([&](int i) { return load(row_of(q, first_row + at_most(v * kLanes + i, rows - 1)) + d); },
                [&](int j, Floats x) { panel[(d + j) * Vectors + v] = x * scale; });
}

// The other way, dividing each query's results by its total. `steps` may scale each column.
template <int Vectors>
void write_results(const Floats* panel, const Floats* totals, const float* steps, const Output& out,
                   int64_t first_row, int64_t rows) {
  for (int v = 0; v * kLanes < rows; ++v) {
    const Floats share = 1 / totals[v];
    for (int64_t d = 0; d < out.columns; d += kLanes)
      transpose([&](int i) { return panel[(d + i) * Vectors + v] * share; },
                [&](int j, Floats x) {
                  if (const int64_t row = v * kLanes + j; row < rows)
                    store(row_of(out, first_row + row) + d, steps ? x * load(steps + d) : x);
                });
  }
}

// One head of the keys that a sequence attends to: its own, and then the shared ones.
struct HeadKeys {
  KeyRows own, shared;

  int64_t length() const { return own.k.rows + shared.k.rows; }
  // Past the end, these repeat the last key and give it no weight.
  const float* key(int64_t i) const { return row(own.k, shared.k, i); }
  const float* value(int64_t i) const { return row(own.v, shared.v, i); }
  float bias_in_bits(int64_t i) const {
    if (i >= length()) return -kInfinity;
    const float* bias = i < own.k.rows ? own.bias : shared.bias;
    return bias ? bias[i < own.k.rows ? i : i - own.k.rows] * kLog2E : 0;
  }

 private:
  const float* row(const Input& first, const Input& second, int64_t i) const {
    i = at_most(i, length() - 1);
    return i < first.rows ? row_of(first, i) : row_of(second, i - first.rows);
  }
};

// One head of one sequence, copied so that its rows adjoin, and the working memory for a panel of queries.
class FloatHead {
 public:
  static constexpr int kPanel = kFloatPanel;

  FloatHead(const HeadKeys& head, int64_t size) : length_(head.length()), size_(size) {
    const int64_t padded = round_up(length_, 16);
    keys_ = static_cast<float*>(
        scratch(Lifetime::task, sizeof(float) * (padded * (2 * size + 1) + (2 * size + kKeyBlock) * kPanel)));
    values_ = keys_ + padded * size;
    bias_ = values_ + padded * size;
    queries_ = bias_ + padded;
    results_ = queries_ + size * kPanel;
    scores_ = results_ + size * kPanel;
    for (int64_t key = 0; key < padded; ++key) {
      for (int64_t d = 0; d < size; d += kLanes) {
        store(keys_ + key * size + d, load(head.key(key) + d));
        store(values_ + key * size + d, load(head.value(key) + d));
      }
      bias_[key] = head.bias_in_bits(key);
    }
  }

  void attend(const Input& q, const Output& out, int64_t first_row, int64_t rows) const {
    const float scale = kLog2E / __builtin_sqrtf(float(size_));
    read_queries<kFloatVectors>(q, first_row, rows, scale, reinterpret_cast<Floats*>(queries_));
    std::memset(results_, 0, sizeof(float) * size_ * kPanel);

    Floats peak[kFloatVectors], total[kFloatVectors] = {};
    for (Floats& lanes : peak) lanes = splat(-kInfinity);
    for (int64_t first = 0; first < length_; first += kKeyBlock) {
      const int64_t count = at_most(length_ - first, kKeyBlock);
      Floats decay[kFloatVectors];
      for (int v = 0; v < kFloatVectors; ++v) decay[v] = peak[v];
      score_keys(first, count, peak);
      for (int v = 0; v < kFloatVectors; ++v) {
        decay[v] = power_of_two(decay[v] - peak[v]);
        total[v] = multiply_add(total[v], decay[v], weigh(scores_ + v * kLanes, count, peak[v]));
      }
      add_values(first, count, decay);
    }
    write_results<kFloatVectors>(reinterpret_cast<const Floats*>(results_), total, nullptr, out, first_row,
                                 rows);
  }

 private:
  // Scores the panel against `count` keys, in base 2, and raises `peak` to the highest.
  __attribute__((noinline)) void score_keys(int64_t first, int64_t count, Floats* peak) const {
    float* const scores = scores_;
    for (int64_t key = 0; key < count; key += kFloatRows) {
      Floats sums[kFloatRows][kFloatVectors];
      STAPES_UNROLL
      for (int r = 0; r < kFloatRows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kFloatVectors; ++v) sums[r][v] = splat(bias_[first + key + r]);
      }
      accumulate_tile(keys_ + (first + key) * size_, size_, 1, queries_, size_, sums);
      STAPES_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) {
        Floats highest = peak[v];
        STAPES_UNROLL
        for (int r = 0; r < kFloatRows; ++r) {
          store(scores + (key + r) * kPanel + v * kLanes, sums[r][v]);
          highest = larger(highest, sums[r][v]);
        }
        peak[v] = highest;
      }
    }
  }

  // Turns one vector's scores into weights, and returns their sum.
  static Floats weigh(float* scores, int64_t count, Floats peak) {
    Floats sum = {};
    STAPES_UNROLL_BY(4)
    for (int64_t key = 0; key < count; ++key) {
      const Floats weight = power_of_two(load(scores + key * kPanel) - peak);
      store(scores + key * kPanel, weight);
      sum += weight;
    }
    return sum;
  }

  // results = results * decay + the block's values, weighted.
  __attribute__((noinline)) void add_values(int64_t first, int64_t count, const Floats* decay) const {
    for (int64_t d = 0; d < size_; d += kFloatRows) {
      float* results = results_ + d * kPanel;
      Floats sums[kFloatRows][kFloatVectors];
      STAPES_UNROLL
      for (int r = 0; r < kFloatRows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kFloatVectors; ++v)
          sums[r][v] = load(results + r * kPanel + v * kLanes) * decay[v];
      }
      accumulate_tile(values_ + first * size_ + d, 1, size_, scores_, count, sums);
      STAPES_UNROLL
      for (int r = 0; r < kFloatRows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kFloatVectors; ++v) store(results + r * kPanel + v * kLanes, sums[r][v]);
      }
    }
  }

  int64_t length_, size_;
  float *keys_, *values_, *bias_;        // padded to whole tiles with keys that have no weight
  float *queries_, *results_, *scores_;  // [size or kKeyBlock][kPanel]
};

template <class Head>
void attention(Input q, const KeyRows& keys, const SharedKeys& shared, const int64_t* offsets,
               int64_t sequences, int64_t head_size, Output out) {
  const int64_t heads = q.columns / head_size;
  // Each part copies the head again, so split the queries only as far as the threads need.
  const int64_t parts = ceil_div(3 * thread_count(), sequences * heads);
  parallel_for(sequences * heads * parts, [&](int64_t task) {
    const int64_t part = task % parts, column = task / parts % heads * head_size,
                  sequence = task / parts / heads;
    const int64_t start = offsets[sequence], length = offsets[sequence + 1] - start;
    const int64_t panels = ceil_div(length, Head::kPanel);
    const int64_t first = panels * part / parts, end = panels * (part + 1) / parts;
    if (first == end) return;
    const auto head_of = [&](auto matrix, int64_t row, int64_t rows) {
      return decltype(matrix){row_of(matrix, row) + column, rows, head_size, matrix.stride};
    };
    const auto keys_of = [&](const KeyRows& all, int64_t row, int64_t rows) {
      return KeyRows{head_of(all.k, row, rows), head_of(all.v, row, rows),
                     all.bias ? all.bias + row : nullptr};
    };
    HeadKeys head_keys{keys_of(keys, start, length), {}};
    if (shared.firsts)
      head_keys.shared =
          keys_of(shared.rows, shared.firsts[sequence], shared.rows.k.rows - shared.firsts[sequence]);
    Head head(head_keys, head_size);
    for (int64_t row = first * Head::kPanel; row < end * Head::kPanel; row += Head::kPanel)
      head.attend(head_of(q, start, length), head_of(out, start, length), row,
                  at_most(length - row, Head::kPanel));
  });
}

}  // namespace
}  // namespace stapes
