// attention.h's scheme with both products in 16-bit integers, which x86 multiplies twice as fast as floats.
// Values keep 13 bits, so the error is that of float16. The instruction set supplies add_pair_products.
#pragma once

#include "attention.h"

namespace stapes {
namespace {

// Each lane of `sums` gains the dot product of that lane's two 16-bit halves in `a` and `b`.
STAPES_INLINE void add_pair_products(Ints& sums, Ints a, Ints b);

// 64 weights of up to 2^13, times values of up to 4095, fit 32 bits. So do 128 products of two values.
constexpr float kLargestShort = 4095.0f, kWeightBits = 13.0f;
constexpr int64_t kLargestShortHead = 128;
static_assert(kKeyBlock <= 64);

// With 16 registers there is none to spare for the product in a tile of three vectors.
constexpr int kPairRows = kFloatRows, kPairVectors = STAPES_REGISTERS > 16 ? 3 : 2;

STAPES_INLINE Ints round_to_pairs(Floats low, Floats high) {
  return (Ints)(((Bits)(low + kRounder) & 0xffff) | (Bits)(high + kRounder) << 16);
}

// The factor that takes kLargestShort to `peak`. `poison` is zero, or NaN if any value was not finite.
STAPES_INLINE Floats step_for(Floats peak, Floats poison) {
  return larger(peak, splat(1e-15f)) * (1 / kLargestShort) + poison;
}

// sums[r] = the sum over i of the pair scalars[r * row_stride + i * step_stride] times panel[i].
STAPES_INLINE void multiply_pairs(const int32_t* scalars, int64_t row_stride, int64_t step_stride,
                                  const Ints* panel, int64_t steps, Ints (&sums)[kPairRows][kPairVectors]) {
  STAPES_UNROLL_BY(4)
  do {
    Ints vectors[kPairVectors];
    STAPES_UNROLL
    for (int v = 0; v < kPairVectors; ++v) vectors[v] = panel[v];
    STAPES_UNROLL
    for (int r = 0; r < kPairRows; ++r) {
      const Ints pair = Ints{} + load<int32_t>(scalars + r * row_stride);
      STAPES_UNROLL
      for (int v = 0; v < kPairVectors; ++v) add_pair_products(sums[r][v], pair, vectors[v]);
    }
    scalars += step_stride, panel += kPairVectors;
  } while (--steps);
}

// A head's rows lie too far apart for the hardware to fetch the next by itself.
template <class T>
STAPES_INLINE void prefetch_row(const Matrix<T>& head, int64_t row) {
  for (int64_t d = 0; d < head.columns; d += kHeadMultiple)
    prefetch_span<kHeadMultiple>(head.data, row * head.stride + d);
}

class ShortHead {
 public:
  static constexpr int kPanel = kPairVectors * kLanes;

  ShortHead(const Input& k, const Input& v, const float* key_bias, int64_t length, int64_t size)
      : length_(length), size_(size) {
    const int64_t padded = round_up(length, 16);
    keys_ = static_cast<int32_t*>(scratch(Lifetime::task, 4 * padded * (size + 2)));
    values_ = keys_ + padded * size / 2;
    key_steps_ = reinterpret_cast<float*>(values_ + padded * size / 2);
    bias_ = key_steps_ + padded;
    for (int64_t key = 0; key < padded; ++key) {
      bias_[key] = key >= length ? -kInfinity : key_bias ? key_bias[key] * kLog2E : 0;
      prefetch_row(k, key + 8), prefetch_row(v, key);
      round_key(row_of(k, at_most(key, length - 1)), key);
    }
    for (int64_t d = 0; d < size; d += kLanes) round_values(v, d);
  }

  void attend(const Input& q, const Output& out, int64_t first_row, int64_t rows) {
    round_queries(q, first_row, rows);
    std::memset(results_, 0, sizeof results_[0] * size_);
    Floats peak[kPairVectors], total[kPairVectors] = {};
    for (Floats& lanes : peak) lanes = splat(-kInfinity);
    for (int64_t first = 0; first < length_; first += kKeyBlock) {
      const int64_t count = at_most(length_ - first, kKeyBlock);
      Floats block_peak[kPairVectors], decay[kPairVectors], gain[kPairVectors];
      for (int64_t i = kPanel * first / length_; i < kPanel * (first + count) / length_; ++i)
        prefetch_row(q, first_row + kPanel + i), prefetch_row(out, first_row + i);
      score_keys(first, count, block_peak);
      for (int v = 0; v < kPairVectors; ++v) {
        const Floats highest = larger(peak[v], block_peak[v]);
        decay[v] = power_of_two(peak[v] - highest);
        gain[v] = power_of_two(block_peak[v] - highest);
        peak[v] = highest;
        // Weights are rounded against their own block's peak, so that one dominant key elsewhere does
        // not round the many small ones to nothing.
        total[v] = multiply_add(total[v], decay[v], gain[v] * round_weights(v, count, block_peak[v]));
      }
      add_values(first, count, decay, gain);
    }
    write_results<kPairVectors>(results_[0], total, value_steps_, out, first_row, rows);
  }

 private:
  void round_key(const float* from, int64_t key) {
    Floats peak = {}, poison = {};
    for (int64_t d = 0; d < size_; d += kLanes) {
      peak = larger(peak, magnitude(load(from + d)));
      poison += load(from + d) * 0.0f;
    }
    const Floats step = step_for(splat(largest_lane(peak)), sum_lanes(poison)), inverse = 1 / step;
    for (int64_t d = 0; d < size_; d += kLanes)
      store(keys_ + (key * size_ + d) / 2,
            __builtin_convertvector(round_to_ints(load(from + d) * inverse), Halves));
    key_steps_[key] = step[0];
  }

  // One step per column. Neighbouring keys share a pair.
  void round_values(const Input& v, int64_t d) {
    Floats peak = {}, poison = {};
    for (int64_t key = 0; key < length_; ++key) {
      peak = larger(peak, magnitude(load(row_of(v, key) + d)));
      poison += load(row_of(v, key) + d) * 0.0f;
    }
    const Floats step = step_for(peak, poison), inverse = 1 / step;
    store(value_steps_ + d, step);
    for (int64_t key = 0; key < length_; key += 2) {
      const Floats next = key + 1 < length_ ? load(row_of(v, key + 1) + d) : Floats{};
      store(values_ + key / 2 * size_ + d,
            round_to_pairs(load(row_of(v, key) + d) * inverse, next * inverse));
    }
  }

  void round_queries(const Input& q, int64_t first_row, int64_t rows) {
    read_queries<kPairVectors>(q, first_row, rows, 1, results_[0]);
    for (int v = 0; v < kPairVectors; ++v) {
      Floats peak = {}, poison = {};
      for (int64_t d = 0; d < size_; ++d) {
        peak = larger(peak, magnitude(results_[d][v]));
        poison += results_[d][v] * 0.0f;
      }
      const Floats step = step_for(peak, poison), inverse = 1 / step;
      for (int64_t d = 0; d < size_; d += 2)
        queries_[d / 2][v] = round_to_pairs(results_[d][v] * inverse, results_[d + 1][v] * inverse);
      query_steps_[v] = step * (kLog2E / __builtin_sqrtf(float(size_)));
    }
  }

  // Scores the panel against `count` keys, in base 2, and gives the highest.
  __attribute__((noinline)) void score_keys(int64_t first, int64_t count, Floats* peak) {
    const int64_t pairs = size_ / 2;
    for (int v = 0; v < kPairVectors; ++v) peak[v] = splat(-kInfinity);
    for (int64_t key = 0; key < count; key += kPairRows) {
      Ints sums[kPairRows][kPairVectors] = {};
      multiply_pairs(keys_ + (first + key) * pairs, pairs, 1, queries_[0], pairs, sums);
      STAPES_UNROLL
      for (int v = 0; v < kPairVectors; ++v) {
        Floats highest = peak[v];
        STAPES_UNROLL
        for (int r = 0; r < kPairRows; ++r) {
          const Floats score =
              multiply_add(to_floats(sums[r][v]) * query_steps_[v], splat(key_steps_[first + key + r]),
                           splat(bias_[first + key + r]));
          scores_[key + r][v] = score;
          highest = larger(highest, score);
        }
        peak[v] = highest;
      }
    }
  }

  // Returns the weights' sum.
  Floats round_weights(int v, int64_t count, Floats peak) {
    const Floats origin = peak - kWeightBits;
    Floats sum = {};
    STAPES_UNROLL_BY(2)
    for (int64_t key = 0; key < count; key += 2) {
      // The upper bound matters only for scores so large that subtracting 13 rounds.
      const Floats low = power_of_two<true>(smaller(splat(kWeightBits), scores_[key][v] - origin));
      const Floats high = power_of_two<true>(smaller(splat(kWeightBits), scores_[key + 1][v] - origin));
      weights_[key / 2][v] = round_to_pairs(low, high);
      sum += low + high;
    }
    return sum;
  }

  __attribute__((noinline)) void add_values(int64_t first, int64_t count, const Floats* decay,
                                            const Floats* gain) {
    const int64_t size = size_;
    for (int64_t d = 0; d < size; d += kPairRows) {
      Ints sums[kPairRows][kPairVectors] = {};
      multiply_pairs(values_ + first / 2 * size + d, 1, size, weights_[0], ceil_div(count, 2), sums);
      STAPES_UNROLL
      for (int r = 0; r < kPairRows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kPairVectors; ++v)
          results_[d + r][v] = multiply_add(results_[d + r][v], decay[v], to_floats(sums[r][v]) * gain[v]);
      }
    }
  }

  int64_t length_, size_;
  int32_t *keys_, *values_;  // [key][size / 2] and [key / 2][size]
  float *key_steps_, *bias_;
  float value_steps_[kLargestShortHead];
  Floats query_steps_[kPairVectors], scores_[kKeyBlock][kPairVectors],
      results_[kLargestShortHead][kPairVectors];
  Ints queries_[kLargestShortHead / 2][kPairVectors], weights_[kKeyBlock / 2][kPairVectors];
};

void attention_int16(Input q, Input k, Input v, const int64_t* offsets, int64_t sequences,
                     const float* key_bias, int64_t head_size, Output out) {
  (head_size <= kLargestShortHead ? attention<ShortHead> : attention<FloatHead>)(q, k, v, offsets, sequences,
                                                                                 key_bias, head_size, out);
}

}  // namespace
}  // namespace stapes
