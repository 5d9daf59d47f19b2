// The convolutions of a FastConformer: those of its stem, and the one in each of its layers.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

void gated_depthwise(Input x, Input taps, const float* bias, const int64_t* offsets, int64_t sequences,
                     Output out) {
  constexpr int64_t kTaskColumns = 128;
  const int64_t blocks = ceil_div(out.columns, kTaskColumns), reach = taps.rows / 2;
  parallel_for(sequences * blocks, [&](int64_t task) {
    const int64_t start = offsets[task / blocks], length = offsets[task / blocks + 1] - start;
    const int64_t first = task % blocks * kTaskColumns, width = at_most(out.columns - first, kTaskColumns);
    auto* gated = static_cast<float*>(scratch(Lifetime::task, 4 * (length + 2 * reach) * width));
    std::memset(gated, 0, 4 * reach * width);
    std::memset(gated + (reach + length) * width, 0, 4 * reach * width);
    for (int64_t row = 0; row < length; ++row) {
      const float* from = row_of(x, start + row) + first;
      for (int64_t i = 0; i < width; i += kLanes)
        store(gated + (reach + row) * width + i, load(from + i) * sigmoid(load(from + out.columns + i)));
    }
    for (int64_t row = 0; row < length; ++row) {
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats sum = load(bias + first + i);
        for (int64_t tap = 0; tap < taps.rows; ++tap)
          sum = multiply_add(load(row_of(taps, tap) + first + i), load(gated + (row + tap) * width + i), sum);
        store(row_of(out, start + row) + first + i, sum * sigmoid(sum));
      }
    }
  });
}

// A 3 by 3 filter and its bias, for one vector of channels.
struct Filter {
  Floats taps[kFilterRows];

  Filter(const Input& all, int64_t channel) {
    STAPES_UNROLL
    for (int i = 0; i < kFilterRows; ++i) taps[i] = load(row_of(all, i) + channel);
  }

  // `read(down, across)` gives the input under each tap.
  template <class Read>
  STAPES_INLINE Floats operator()(const Read& read) const {
    Floats sum = taps[kFilterRows - 1];
    STAPES_UNROLL
    for (int i = 0; i < kFilterRows - 1; ++i) sum = multiply_add(taps[i], read(i / 3, i % 3), sum);
    return sum;
  }
};

void halve(Input x, int64_t bins, Input filters, Output out) {
  const int64_t frames = x.rows / bins, out_bins = bins / 2;
  parallel_for(out.rows / out_bins, [&](int64_t frame) {
    for (int64_t channel = 0; channel < out.columns; channel += kLanes) {
      const Filter filter(filters, channel);
      for (int64_t bin = 0; bin < out_bins; ++bin)
        store(row_of(out, frame * out_bins + bin) + channel, filter([&](int down, int across) {
                const int64_t t = 2 * frame + down - 1, f = 2 * bin + across - 1;
                return t < 0 || t >= frames || f < 0 ? Floats{} : load(row_of(x, t * bins + f) + channel);
              }));
    }
  });
}

// The first convolution's result is a hundred times the size of the features. So only a few of its frames
// exist at a time, for one vector of channels, and they stay in the first-level cache.
void halve_twice(Input features, Input first_filters, Input second_filters, Output out) {
  constexpr int64_t kTaskFrames = 3, kInnerFrames = 2 * kTaskFrames + 1, kOuterFrames = 2 * kInnerFrames + 1;
  const int64_t inner_frames = ceil_div(features.rows, 2), out_frames = ceil_div(inner_frames, 2);
  // Each has a column of zeros on its left. An even number of bins never reads past the right.
  const int64_t outer_width = features.columns + 1, inner_width = features.columns / 2 + 1;
  const int64_t out_bins = features.columns / 4;
  parallel_for(ceil_div(out_frames, kTaskFrames), [&](int64_t task) {
    const int64_t first = task * kTaskFrames, first_inner = 2 * first - 1, first_outer = 2 * first_inner - 1;
    const size_t bytes = sizeof(Floats) * kInnerFrames * inner_width + 4 * kOuterFrames * outer_width;
    auto* inner = static_cast<Floats*>(std::memset(scratch(Lifetime::task, bytes), 0, bytes));
    auto* outer = reinterpret_cast<float*>(inner + kInnerFrames * inner_width);
    for (int64_t t = at_least(-first_outer, 0); t < at_most(features.rows - first_outer, kOuterFrames); ++t)
      std::memcpy(outer + t * outer_width + 1, row_of(features, first_outer + t), 4 * features.columns);

    for (int64_t channel = 0; channel < out.columns; channel += kLanes) {
      const Filter spread(first_filters, channel);
      for (int64_t t = at_least(-first_inner, 0); t < at_most(inner_frames - first_inner, kInnerFrames); ++t)
        for (int64_t f = 0; f < inner_width - 1; ++f)
          inner[t * inner_width + f + 1] = larger(Floats{}, spread([&](int down, int across) {
            return splat(outer[(2 * t + down) * outer_width + 2 * f + across]);
          }));
      const Filter narrow(second_filters, channel);
      for (int64_t t = 0; t < at_most(out_frames - first, kTaskFrames); ++t)
        for (int64_t f = 0; f < out_bins; ++f)
          store(row_of(out, (first + t) * out_bins + f) + channel, narrow([&](int down, int across) {
                  return inner[(2 * t + down) * inner_width + 2 * f + across];
                }));
    }
  });
}

}  // namespace
}  // namespace stapes
