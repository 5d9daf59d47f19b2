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

  Element* keys(int64_t page) const {
    return static_cast<Element*>(cache.data) + page * cache.page_stride +
           head * cache.head_size * kPageTokens;
  }
  Element* values(int64_t page) const { return keys(page) + cache.heads * cache.head_size * kPageTokens; }
};

// One head of `Tokens` rows that adjoin on one page.
template <int Tokens, class Format>
void write_tokens(const Input& k, const Input& v, int64_t row, int64_t slot, const HeadPages<Format>& pages) {
  const int64_t page = slot / kPageTokens, place = slot % kPageTokens, size = pages.cache.head_size;
  auto *keys = pages.keys(page) + place, *values = pages.values(page) + place * size;
  for (int64_t d = 0, column = pages.head * size; d < size; d += kLanes, column += kLanes) {
    if constexpr (Tokens == kLanes) {
      transpose([&](int i) { return load(row_of(k, row + i) + column); },
                [&](int j, Floats x) { store(keys + (d + j) * kPageTokens, Format::narrow(x)); });
    } else {
      const auto narrowed = Format::narrow(load(row_of(k, row) + column));
      STAPES_UNROLL
      for (int j = 0; j < kLanes; ++j) keys[(d + j) * kPageTokens] = narrowed[j];
    }
    for (int i = 0; i < Tokens; ++i)
      store(values + i * size + d, Format::narrow(load(row_of(v, row + i) + column)));
  }
}

bool adjoin(const int64_t* slots) {
  for (int i = 1; i < kLanes; ++i)
    if (slots[i] != slots[0] + i || slots[i] % kPageTokens == 0) return false;
  return true;
}

void write_cache(Input k, Input v, const int64_t* slots, const PagedCache& cache) {
  with_storage(cache.storage, [&](auto format) {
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
    score_page<Format>(query, size, pool.keys(pages[p]),
                       p + 1 < page_count ? pool.keys(pages[p + 1]) : pool.values(pages[0]), scores);
    STAPES_UNROLL
    for (int i = 0; i < kPageTokens / kLanes; ++i) {
      const int64_t first = p * kPageTokens + i * kLanes;
      Floats score = scores[i] * scale;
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
    const Floats weight = power_of_two(load(weights + first) - highest);
    store(weights + first, weight);
    total += weight;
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
  with_storage(cache.storage, [&](auto format) {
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
