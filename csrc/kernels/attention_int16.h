// attention.h's scheme with both products in 16-bit integers, which x86 multiplies twice as fast as floats.
// Values keep 13 bits, so the error is that of float16. Beside int8 layers, whose results are no finer than
// that, the scores are computed from bytes, which is twice as fast again.
#pragma once

#include "attention.h"
#include "quantize.h"

namespace stapes {
namespace {

// The instruction set supplies these three.
// Each lane of `sums` gains the dot product of that lane's two 16-bit halves in `a` and `b`.
STAPES_INLINE void add_pair_products(Ints& sums, Ints a, Ints b);
// The same for four bytes. `sums` may keep two 16-bit halves, as the int8 tile does, until `whole_sums`.
STAPES_INLINE void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes);
STAPES_INLINE Ints whole_sums(Ints sums);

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
// With `Bytes`, each is four bytes instead.
template <bool Bytes = false>
STAPES_INLINE void multiply_pairs(const int32_t* scalars, int64_t row_stride, int64_t step_stride,
                                  const Ints* panel, int64_t steps, Ints (&sums)[kPairRows][kPairVectors]) {
  STAPES_UNROLL_BY(4)
  for (int64_t step = 0; step < steps; ++step) {
    Ints vectors[kPairVectors];
    STAPES_UNROLL
    for (int v = 0; v < kPairVectors; ++v) vectors[v] = panel[v];
    STAPES_UNROLL
    for (int r = 0; r < kPairRows; ++r) {
      const Ints pair = Ints{} + load<int32_t>(scalars + r * row_stride);
      STAPES_UNROLL
      for (int v = 0; v < kPairVectors; ++v) {
        if constexpr (Bytes)
          add_byte_products(sums[r][v], pair, vectors[v]);
        else
          add_pair_products(sums[r][v], pair, vectors[v]);
      }
    }
    scalars += step_stride, panel += kPairVectors;
  }
}

// A head's rows lie too far apart for the hardware to fetch the next by itself.
STAPES_INLINE void prefetch_row(const float* rows, int64_t size, int64_t first = 0) {
  for (int64_t d = 0; d < size; d += kHeadMultiple) prefetch_span<kHeadMultiple>(rows, first + d);
}

// The scale that keeps a row of kChunk values within the limits of quantize.h.
STAPES_INLINE Floats byte_step_for(Floats peak, Floats lane_squares, Floats poison) {
  Floats norm;
  for (int i = 0; i < kLanes; ++i) norm[i] = __builtin_sqrtf(lane_squares[i]);
  return larger(larger(peak * (1 / kLargestValue), norm * (1 / kLargestLaneNorm)), splat(1e-15f)) + poison;
}

// With ByteScores, the head's size must be kChunk.
template <bool ByteScores>
class ShortHead {
 public:
  static constexpr int kPanel = kPairVectors * kLanes;

  ShortHead(const HeadKeys& head, int64_t size) : length_(head.length()), size_(size) {
    const int64_t padded = round_up(length_, 16);
    keys_ = static_cast<int32_t*>(scratch(Lifetime::task, 4 * padded * (size + 2)));
    values_ = keys_ + padded * size / 2;
    key_steps_ = reinterpret_cast<float*>(values_ + padded * size / 2);
    bias_ = key_steps_ + padded;
    for (int64_t key = 0; key < padded; ++key) {
      bias_[key] = head.bias_in_bits(key);
      prefetch_row(head.key(key + 8), size), prefetch_row(head.value(key), size);
      if constexpr (!ByteScores) round_key(head.key(key), key);
    }
    if constexpr (ByteScores) round_keys_to_bytes(head, padded);
    for (int64_t d = 0; d < size; d += kLanes) round_values(head, d);
  }

  void attend(const Input& q, const Output& out, int64_t first_row, int64_t rows) {
    round_queries(q, first_row, rows);
    std::memset(results_, 0, sizeof results_[0] * size_);
    Floats peak[kPairVectors], total[kPairVectors] = {};
    for (Floats& lanes : peak) lanes = splat(-kInfinity);
    for (int64_t first = 0; first < length_; first += kKeyBlock) {
      const int64_t count = at_most(length_ - first, kKeyBlock);
      Floats block_peak[kPairVectors], decay[kPairVectors], gain[kPairVectors];
      for (int64_t i = kPanel * first / length_; i < kPanel * (first + count) / length_; ++i) {
        prefetch_row(q.data, size_, (first_row + kPanel + i) * q.stride);
        prefetch_row(out.data, size_, (first_row + i) * out.stride);
      }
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

  // The keys' mean is taken off first. It moves all of a query's scores alike, and would waste their bits.
  void round_keys_to_bytes(const HeadKeys& head, int64_t padded) {
    constexpr int kVectors = kChunk / kLanes;
    Floats mean[kVectors] = {};
    for (int64_t key = 0; key < length_; ++key)
      for (int i = 0; i < kVectors; ++i) mean[i] += load(head.key(key) + i * kLanes);
    for (Floats& lanes : mean) lanes /= float(length_);
    for (int64_t key = 0; key < padded; ++key) {
      Floats centred[kVectors], peak = {}, squares = {};
      for (int i = 0; i < kVectors; ++i) {
        centred[i] = load(head.key(key) + i * kLanes) - mean[i];
        peak = larger(peak, magnitude(centred[i]));
        squares = multiply_add(centred[i], centred[i], squares);
      }
      const Floats lane_squares = splat(largest_lane(sum_lanes<4>(squares + swap_lanes<1>(squares))));
      const Floats step = byte_step_for(splat(largest_lane(peak)), lane_squares, sum_lanes(squares * 0.0f));
      const Floats inverse = 1 / step;
      int32_t* fours = keys_ + key * (kChunk / 4);
      for (int i = 0; i < kVectors; ++i)
        store_int8(reinterpret_cast<int8_t*>(fours) + i * kLanes, round_to_ints(centred[i] * inverse));
      for (int i = 0; i < kChunk / 4; i += kLanes) store(fours + i, load<Bits>(fours + i) ^ 0x80808080u);
      key_steps_[key] = step[0];
    }
  }

  // One step per column. Neighbouring keys share a pair.
  void round_values(const HeadKeys& head, int64_t d) {
    Floats peak = {}, poison = {};
    for (int64_t key = 0; key < length_; ++key) {
      const Floats value = load(head.value(key) + d);
      peak = larger(peak, magnitude(value));
      poison += value * 0.0f;
    }
    const Floats step = step_for(peak, poison), inverse = 1 / step;
    store(value_steps_ + d, step);
    for (int64_t key = 0; key < length_; key += 2) {
      const Floats next = key + 1 < length_ ? load(head.value(key + 1) + d) : Floats{};
      store(values_ + key / 2 * size_ + d,
            round_to_pairs(load(head.value(key) + d) * inverse, next * inverse));
    }
  }

  void round_queries(const Input& q, int64_t first_row, int64_t rows) {
    read_queries<kPairVectors>(q, first_row, rows, 1, results_[0]);
    for (int v = 0; v < kPairVectors; ++v) {
      const Floats step = ByteScores ? round_queries_to_bytes(v) : round_queries_to_pairs(v);
      query_steps_[v] = step * (kLog2E / __builtin_sqrtf(float(size_)));
    }
  }

  Floats round_queries_to_pairs(int v) {
    Floats peak = {}, poison = {};
    for (int64_t d = 0; d < size_; ++d) {
      peak = larger(peak, magnitude(results_[d][v]));
      poison += results_[d][v] * 0.0f;
    }
    const Floats step = step_for(peak, poison), inverse = 1 / step;
    for (int64_t d = 0; d < size_; d += 2)
      queries_[d / 2][v] = round_to_pairs(results_[d][v] * inverse, results_[d + 1][v] * inverse);
    return step;
  }

  Floats round_queries_to_bytes(int v) {
    Floats peak = {}, squares[2] = {};
    for (int d = 0; d < kChunk; d += 2) {
      const Floats a = results_[d][v], b = results_[d + 1][v];
      peak = larger(larger(peak, magnitude(a + b)), larger(magnitude(a), magnitude(b)));
      squares[d / 2 % 2] += a * a + b * b;
    }
    const Floats step = byte_step_for(peak, larger(squares[0], squares[1]), (squares[0] + squares[1]) * 0.0f);
    const Floats inverse = 1 / step;
    corrections_[v] = Ints{};
    for (int d = 0; d < kChunk; d += 4) {
      Bits four = {}, negated = {};
      for (int i = 0; i < 4; ++i) {
        const Bits value = (Bits)round_to_ints(results_[d + i][v] * inverse);
        four |= (value & 0xff) << 8 * i, negated |= (-value & 0xff) << 8 * i;
      }
      queries_[d / 4][v] = (Ints)four;
      add_byte_products(corrections_[v], (Ints)(Bits{} + 0x80808080u), (Ints)negated);
    }
    return step;
  }

  // Scores the panel against `count` keys, in base 2, and gives the highest.
  __attribute__((noinline)) void score_keys(int64_t first, int64_t count, Floats* peak) {
    const int64_t steps = ByteScores ? kChunk / 4 : size_ / 2;
    for (int v = 0; v < kPairVectors; ++v) peak[v] = splat(-kInfinity);
    for (int64_t key = 0; key < count; key += kPairRows) {
      Ints sums[kPairRows][kPairVectors];
      STAPES_UNROLL
      for (int r = 0; r < kPairRows; ++r) {
        STAPES_UNROLL
        for (int v = 0; v < kPairVectors; ++v) sums[r][v] = ByteScores ? corrections_[v] : Ints{};
      }
      multiply_pairs<ByteScores>(keys_ + (first + key) * steps, steps, 1, queries_[0], steps, sums);
      STAPES_UNROLL
      for (int v = 0; v < kPairVectors; ++v) {
        Floats highest = peak[v];
        STAPES_UNROLL
        for (int r = 0; r < kPairRows; ++r) {
          const Floats sum = to_floats(ByteScores ? whole_sums(sums[r][v]) : sums[r][v]);
          const Floats score = multiply_add(sum * query_steps_[v], splat(key_steps_[first + key + r]),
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
  Ints corrections_[kPairVectors];  // cancel the 128 that is added to keys in bytes
};

void attention_int16(Input q, const KeyRows& keys, const SharedKeys& shared, const int64_t* offsets,
                     int64_t sequences, int64_t head_size, Output out) {
  const Attention attend =
      head_size <= kLargestShortHead ? attention<ShortHead<false>> : attention<FloatHead>;
  attend(q, keys, shared, offsets, sequences, head_size, out);
}

void attention_int8(Input q, const KeyRows& keys, const SharedKeys& shared, const int64_t* offsets,
                    int64_t sequences, int64_t head_size, Output out) {
  const Attention attend = head_size == kChunk ? attention<ShortHead<true>> : attention_int16;
  attend(q, keys, shared, offsets, sequences, head_size, out);
}

}  // namespace
}  // namespace stapes
