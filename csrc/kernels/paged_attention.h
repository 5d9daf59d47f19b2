// Writing to the paged pool, and attention over it. Each query row is worked out by itself, so a token
// gets the same result whether it comes in a prompt or in a decoding step.
#pragma once

#include "storage.h"

namespace stapes {
namespace {

template <class Format>
struct HeadPages {
  using Element = typename Format::Element;
  const PagedCache& cache;
  int64_t head;

  int64_t block() const { return kPageTokens * (cache.head_size + (kIsScaled<Format> ? sizeof(float) : 0)); }
  Element* keys(int64_t page) const {
    return static_cast<Element*>(cache.data) + page * cache.page_stride + head * block();
  }
  Element* values(int64_t page) const { return keys(page) + cache.heads * block(); }
  // Where the scale of a block's token is kept.
  Element* scale(Element* block, int64_t place) const {
    return block + cache.head_size * kPageTokens + place * sizeof(float);
  }
};

// Stores the scale that takes one head of a row to int8, and returns its inverse. A value that is not finite
// makes the scale NaN, so that it shows in the output.
inline float store_scale(const float* head, int64_t size, void* to) {
  Floats peak = splat(1e-15f), poison = {};
  for (int64_t d = 0; d < size; d += kLanes) {
    peak = larger(magnitude(load(head + d)), peak);
    poison += load(head + d) * 0.0f;
  }
  const float scale = largest_lane(peak) / 127 + sum_lanes(poison)[0];
  store(to, scale);
  return 1 / scale;
}

template <class Format>
STAPES_INLINE void store_narrowed(typename Format::Element* to, Floats x) {
  if constexpr (kIsScaled<Format>)
    store_int8(to, round_to_ints(x));
  else
    store(to, Format::narrow(x));
}

// One head of `Tokens` rows that adjoin on one page.
template <int Tokens, class Format>
void write_tokens(const Input& k, const Input& v, int64_t row, int64_t slot, const HeadPages<Format>& pages) {
  const int64_t page = slot / kPageTokens, place = slot % kPageTokens, size = pages.cache.head_size;
  const int64_t column = pages.head * size;
  auto *keys = pages.keys(page), *values = pages.values(page);
  float key_gains[Tokens] = {}, value_gains[Tokens] = {};
  if constexpr (kIsScaled<Format>) {
    for (int i = 0; i < Tokens; ++i) {
      key_gains[i] = store_scale(row_of(k, row + i) + column, size, pages.scale(keys, place + i));
      value_gains[i] = store_scale(row_of(v, row + i) + column, size, pages.scale(values, place + i));
    }
  }
  for (int64_t d = 0; d < size; d += kLanes) {
    const auto read = [&](const Input& from, const float* gains, int i) {
      const Floats x = load(row_of(from, row + i) + column + d);
      return kIsScaled<Format> ? x * gains[i] : x;
    };
    if constexpr (Tokens == kLanes) {
      transpose([&](int i) { return read(k, key_gains, i); },
                [&](int j, Floats x) { store_narrowed<Format>(keys + (d + j) * kPageTokens + place, x); });
    } else {
      typename Format::Element narrowed[kLanes];
      store_narrowed<Format>(narrowed, read(k, key_gains, 0));
      STAPES_UNROLL
      for (int j = 0; j < kLanes; ++j) keys[(d + j) * kPageTokens + place] = narrowed[j];
    }
    for (int i = 0; i < Tokens; ++i)
      store_narrowed<Format>(values + (place + i) * size + d, read(v, value_gains, i));
  }
}

bool adjoin(const int64_t* slots) {
  for (int i = 1; i < kLanes; ++i)
    if (slots[i] != slots[0] + i || slots[i] % kPageTokens == 0) return false;
  return true;
}

void write_cache(Input k, Input v, const int64_t* slots, const PagedCache& cache) {
  with_pool_storage(cache.storage, [&](auto format) {
    parallel_for(ceil_div(k.rows, kPageTokens) * cache.heads, [&](int64_t task) {
      const HeadPages<decltype(format)> pages{cache, task % cache.heads};
      const int64_t first = task / cache.heads * kPageTokens, end = at_most(first + kPageTokens, k.rows);
      for (int64_t row = first; row < end;) {
        const bool many = row + kLanes <= end && adjoin(slots + row);
        many ? write_tokens<kLanes>(k, v, row, slots[row], pages)
             : write_tokens<1>(k, v, row, slots[row], pages);
        row += many ? kLanes : 1;
      }
    });
  });
}

// Pages are scattered, so the hardware cannot guess the next one. While one block is read, the same
// place in the next is fetched.
template <class Format, class Element>
STAPES_INLINE void score_page(const float* query, int64_t size, const Element* keys, const Element* next,
                              Floats (&scores)[kPageTokens / kLanes]) {
  for (int64_t d = 0; d < size; ++d) {
    prefetch_span<kPageTokens>(next + d * kPageTokens);
    const Floats scalar = splat(query[d]);
    STAPES_UNROLL
    for (int i = 0; i < kPageTokens / kLanes; ++i)
      scores[i] = multiply_add(scalar, Format::read(keys + d * kPageTokens + i * kLanes), scores[i]);
  }
}

// Averages Width columns of the values, from column `d` on. `following` is the block that is read next.
template <int Width, class Format>
inline void average_values(const HeadPages<Format>& pool, const int64_t* pages, int64_t length,
                           const float* weights, float share, int64_t d,
                           const typename Format::Element* following, float* out) {
  const int64_t size = pool.cache.head_size;
  Floats sums[Width / kLanes] = {};
  for (int64_t first = 0; first < length; first += kPageTokens, ++pages) {
    const auto* values = pool.values(pages[0]) + d;
    const auto* next = (first + kPageTokens < length ? pool.values(pages[1]) : following) + d;
    for (int64_t place = 0; place < at_most(length - first, kPageTokens); ++place) {
      prefetch_span<Width>(next + place * size);
      const Floats weight = splat(weights[first + place]);
      STAPES_UNROLL
      for (int i = 0; i < Width / kLanes; ++i)
        sums[i] = multiply_add(weight, Format::read(values + place * size + i * kLanes), sums[i]);
    }
  }
  STAPES_UNROLL
  for (int i = 0; i < Width / kLanes; ++i) store(out + d + i * kLanes, sums[i] * share);
}

template <class Format>
void attend_pages(const float* query, const HeadPages<Format>& pool, const int64_t* pages, int64_t length,
                  const float* bias, const typename Format::Element* following, float* out) {
  const int64_t size = pool.cache.head_size, page_count = ceil_div(length, kPageTokens);
  auto* weights = static_cast<float*>(scratch(Lifetime::task, sizeof(float) * page_count * kPageTokens));
  const float scale = 1 / __builtin_sqrtf(float(size));

  Floats peak = splat(-kInfinity);
  for (int64_t p = 0; p < page_count; ++p) {
    Floats scores[kPageTokens / kLanes] = {};
    auto* keys = pool.keys(pages[p]);
    if constexpr (kIsScaled<Format>) {
      prefetch_span<kPageTokens * sizeof(float)>(pool.scale(keys, 0));
      prefetch_span<kPageTokens * sizeof(float)>(pool.scale(pool.values(pages[p]), 0));
    }
    score_page<Format>(query, size, keys,
                       p + 1 < page_count ? pool.keys(pages[p + 1]) : pool.values(pages[0]), scores);
    STAPES_UNROLL
    for (int i = 0; i < kPageTokens / kLanes; ++i) {
      const int64_t first = p * kPageTokens + i * kLanes;
      Floats score = scores[i] * scale;
      if constexpr (kIsScaled<Format>) score *= load(pool.scale(keys, i * kLanes));
      if (bias) score += load(bias + pages[p] * kPageTokens + i * kLanes);
      // Select rather than add: past its length a page holds whatever its last owner left, NaN included.
      score = lane_numbers() < int32_t(length - first) ? score * kLog2E : splat(-kInfinity);
      store(weights + first, score);
      peak = larger(peak, score);
    }
  }

  const float highest = largest_lane(peak);
  Floats total = {};
  for (int64_t first = 0; first < length; first += kLanes) {
    Floats weight = power_of_two(load(weights + first) - highest);
    total += weight;
    if constexpr (kIsScaled<Format>)
      weight *= load(pool.scale(pool.values(pages[first / kPageTokens]), first % kPageTokens));
    store(weights + first, weight);
  }

  const float share = 1 / sum_lanes(total)[0];
  int64_t d = 0;
  for (; d + 64 <= size; d += 64) average_values<64>(pool, pages, length, weights, share, d, following, out);
  for (; d < size; d += kHeadMultiple)
    average_values<kHeadMultiple>(pool, pages, length, weights, share, d, following, out);
}

void paged_attention(Input q, const PagedCache& cache, const PagedKeys& keys, Output out) {
  // Neighbouring rows of a prompt read the same pages, which then come from cache.
  constexpr int64_t kTaskRows = 8;
  const int64_t heads = q.columns / cache.head_size, heads_per_key = heads / cache.heads;
  with_pool_storage(cache.storage, [&](auto format) {
    parallel_for(ceil_div(q.rows, kTaskRows) * heads, [&](int64_t task) {
      const int64_t head = task % heads, first = task / heads * kTaskRows, column = head * cache.head_size;
      const HeadPages<decltype(format)> pool{cache, head / heads_per_key};
      for (int64_t row = first; row < at_most(first + kTaskRows, q.rows); ++row) {
        const auto* following = pool.keys(keys.pages[keys.page_starts[at_most(row + 1, q.rows - 1)]]);
        attend_pages(row_of(q, row) + column, pool, keys.pages + keys.page_starts[row], keys.lengths[row],
                     keys.bias, following, row_of(out, row) + column);
      }
    });
  });
}

}  // namespace
}  // namespace stapes
