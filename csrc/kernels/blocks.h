// How a product is divided among threads.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

constexpr int64_t kLineBytes = 64, kPrefetchBytes = 2048;

// Asks for the weights that a tile will need a little later. With few rows they come from main memory.
STAPES_INLINE void prefetch_weights(const void* weights) {
  prefetch_span<1>(static_cast<const char*>(weights), kPrefetchBytes);
}

// Weights that are asked for while others are multiplied: `step` more bytes for each cache line of those.
struct Lookahead {
  const int8_t* weights;
  int64_t offset, step;

  STAPES_INLINE void fetch() {
    prefetch_span<1>(weights, offset);
    offset += step;
  }
};

// Calls body(row, first_column, end_column) for each tile of rows and each run of whole panels.
template <int TileRows, int64_t Panel, class Body>
STAPES_INLINE void for_each_block(const Output& out, int64_t bytes_per_column, const Body& body) {
  // A task's weights stay in the second-level cache while its rows pass by.
  constexpr int64_t kTaskWeightBytes = 192 * 1024, kTaskRows = 192;
  const int64_t tiles = ceil_div(out.rows, TileRows), panels = ceil_div(out.columns, Panel);
  const int64_t row_blocks = ceil_div(out.rows, kTaskRows);
  const int64_t cached_panels = at_least(kTaskWeightBytes / (Panel * bytes_per_column), 1);
  // A multiple of the thread count, so that equal tasks end together.
  const int64_t column_blocks = at_most(round_up(ceil_div(panels, cached_panels), thread_count()), panels);
  parallel_for(row_blocks * column_blocks, [&](int64_t task) {
    const int64_t across = task % column_blocks, down = task / column_blocks;
    for (int64_t tile = tiles * down / row_blocks; tile < tiles * (down + 1) / row_blocks; ++tile)
      body(tile * TileRows, panels * across / column_blocks * Panel,
           panels * (across + 1) / column_blocks * Panel);
  });
}

}  // namespace
}  // namespace stapes
