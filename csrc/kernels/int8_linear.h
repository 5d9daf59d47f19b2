// Int8 products. An instruction set supplies the register tile as a struct:
//
//   kRows, kVectors    the tile's size: rows of x by vectors of output channels
//   kUnsignedWeights   whether its multiply wants weights stored plus 128
//   kMostPanels        how many adjoining panels it can take at once, if it has fewer rows
//   multiply<Rows, Panels>(x, corrections, panel, chunks, lookahead, sums)
//
// x is [chunks][kRows][kChunk] and a panel is [columns / 4][output channels][4].
#pragma once

#include "blocks.h"
#include "epilogue.h"
#include "quantize.h"

namespace stapes {
namespace {

// What cancels the 128 added to weights, for one row and chunk.
struct Correction {
  int16_t lanes[2];  // for each 16-bit lane of this chunk, wrapping as the lane does
  int32_t total;     // for the row up to and including this chunk
};

template <class Tile>
void pack_int8(Matrix<const int8_t> weight, int8_t* packed) {
  constexpr int kPanel = Tile::kVectors * kLanes;
  parallel_for(ceil_div(weight.rows, kPanel), [&](int64_t panel) {
    int8_t* to = packed + panel * kPanel * weight.columns;
    for (int64_t column = 0; column < weight.columns; column += 4) {
      for (int64_t row = panel * kPanel; row < (panel + 1) * kPanel; ++row, to += 4) {
        const uint32_t four = row < weight.rows ? load<uint32_t>(row_of(weight, row) + column) : 0;
        store(to, Tile::kUnsignedWeights ? four ^ 0x80808080u : four);
      }
    }
  });
}

// Scales one row's sums for columns `first` to `end` and finishes them. `sums` starts at `first`.
__attribute__((noinline)) void finish_int8(const int32_t* sums, float row_scale, const float* weight_scales,
                                           const Epilogue epilogue, const Output out, int64_t row,
                                           int64_t first, int64_t end) {
  const auto finish_vector = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    const Floats scales = load_some(weight_scales + column, count) * row_scale;
    finish(to_floats(load_some<Ints>(sums + (column - first), count)) * scales, epilogue, out, row, column,
           count);
  };
  int64_t column = first;
  STAPES_UNROLL_BY(2)
  for (; column + kLanes <= end; column += kLanes) finish_vector(column, kLanes);
  if (column < end) finish_vector(column, end - column);
}

// The quantised rows of one call, in tiles.
template <class Tile>
struct TiledRows {
  int64_t tiles, chunks;
  int8_t* values;
  Correction* corrections;  // [tiles][chunks][kRows]
  float* scales;

  explicit TiledRows(const Input& x)
      : tiles(ceil_div(x.rows, Tile::kRows)), chunks(round_up(x.columns, kRotationBlock) / kChunk) {
    const int64_t rows = tiles * Tile::kRows;
    values = static_cast<int8_t*>(
        scratch(Lifetime::call, rows * (chunks * (kChunk + sizeof(Correction)) + sizeof(float))));
    corrections = reinterpret_cast<Correction*>(values + rows * chunks * kChunk);
    scales = reinterpret_cast<float*>(corrections + rows * chunks);
  }

  void fill(const Input& x, const Prologue& prologue, int64_t row) const {
    const int64_t first = row / Tile::kRows * Tile::kRows * chunks + row % Tile::kRows;
    int32_t total = 0;
    scales[row] = quantize_row<true>(row_of(x, row), x.columns, prologue, values + first * kChunk,
                                     Tile::kRows * kChunk, [&](int64_t chunk, int32_t one, int32_t other) {
                                       if constexpr (Tile::kUnsignedWeights)
                                         corrections[first + chunk * Tile::kRows] = {
                                             {int16_t(-128 * one), int16_t(-128 * other)},
                                             total -= 128 * (one + other)};
                                     });
  }
};

// One tile of rows against adjoining panels. The rows of `sums` are `width` apart.
template <class Tile, int Rows, int Panels = 1>
STAPES_INLINE void multiply_tile(const TiledRows<Tile>& x, int64_t row, const int8_t* panel, Lookahead ahead,
                                 int32_t* sums, int64_t width) {
  Ints tile[Rows][Panels * Tile::kVectors];
  Tile::template multiply<Rows, Panels>(x.values + row * x.chunks * kChunk, x.corrections + row * x.chunks,
                                        panel, x.chunks, ahead, tile);
  STAPES_UNROLL
  for (int r = 0; r < Rows; ++r) {
    STAPES_UNROLL
    for (int v = 0; v < Panels * Tile::kVectors; ++v) store(sums + r * width + v * kLanes, tile[r][v]);
  }
}

// Where one function holds tiles of several sizes, the compiler runs out of registers for all of them.
template <class Tile, int Rows, int Panels = 1, class... Arguments>
__attribute__((noinline)) void multiply_tile_apart(const TiledRows<Tile>& x, Arguments... arguments) {
  multiply_tile<Tile, Rows, Panels>(x, arguments...);
}

// One tile of rows against a run of panels. `sums` has room for the tile's rows over the whole run.
template <class Tile, int Rows>
__attribute__((noinline)) void multiply_panels(const TiledRows<Tile>& x, int64_t row, const int8_t* packed,
                                               int64_t first_column, int64_t end_column, int32_t* sums,
                                               const Input& residual, const Output& out) {
  constexpr int kPanel = Tile::kVectors * kLanes;
  const int64_t width = end_column - first_column;
  for (int64_t column = 0; column < width; column += kPanel) {
    // Or finishing would wait for memory, with no products to do meanwhile.
    for (int r = 0; r < Rows; ++r) {
      prefetch_span<kPanel>(row_of(out, row + r), first_column + column);
      if (residual.data) prefetch_span<kPanel>(row_of(residual, row + r), first_column + column);
    }
    const int8_t* panel = packed + (first_column + column) * x.chunks * kChunk;
    multiply_tile<Tile, Rows>(x, row, panel, {panel, kPrefetchBytes, kLineBytes}, sums + column, width);
  }
}

// A decoding step has few rows, and its weights come from main memory. So all the rows go over one panel at
// a time, and each tile meanwhile fetches its share of the next. `sums` has room for all the rows.
template <class Tile>
__attribute__((noinline)) void multiply_few_rows(const TiledRows<Tile>& x, int64_t rows, const int8_t* panels,
                                                 int64_t width, int32_t* sums) {
  constexpr int kPanel = Tile::kVectors * kLanes;
  const int64_t column_bytes = x.chunks * kChunk, panel_bytes = kPanel * column_bytes;
  int64_t column = 0;
  // With hardly any arithmetic, a core reads several streams a quarter faster than it reads one.
  with_count<Tile::kRows>(rows, [&](auto count) {
    constexpr int kCount = decltype(count)::value, kPanels = at_most(Tile::kRows / kCount, Tile::kMostPanels);
    if constexpr (kPanels > 1)
      for (; column + kPanels * kPanel <= width; column += kPanels * kPanel)
        multiply_tile_apart<Tile, kCount, kPanels>(x, 0, panels + column * column_bytes, Lookahead{},
                                                   sums + column, width);
  });
  for (; column < width; column += kPanel) {
    const int8_t* panel = panels + column * column_bytes;
    for (int64_t row = 0; row < rows; row += Tile::kRows) {
      const int64_t count = at_most(rows - row, Tile::kRows);
      const Lookahead ahead = x.tiles == 1 ? Lookahead{panel, kPrefetchBytes, kLineBytes}
                                           : Lookahead{panel, panel_bytes + panel_bytes * row / rows,
                                                       ceil_div(kLineBytes * count, rows)};
      with_count<Tile::kRows>(count, [&](auto tile_rows) {
        multiply_tile_apart<Tile, decltype(tile_rows)::value>(x, row, panel, ahead,
                                                              sums + row * width + column, width);
      });
    }
  }
}

template <class Tile>
void int8_linear(Input x, const Prologue& prologue, const int8_t* packed, const float* weight_scales,
                 const Epilogue& epilogue, Output out) {
  constexpr int64_t kQuantizeRows = 12, kPanel = Tile::kVectors * kLanes, kFewRows = 48;
  const TiledRows<Tile> tiled(x);
  parallel_for(ceil_div(x.rows, kQuantizeRows), [&](int64_t task) {
    for (int64_t row = task * kQuantizeRows; row < at_most((task + 1) * kQuantizeRows, x.rows); ++row)
      tiled.fill(x, prologue, row);
  });

  // Calls multiply(sums) for so many rows of a run of panels, and finishes them.
  const auto compute = [&](int64_t row, int64_t rows, int64_t first_column, int64_t end_column,
                           const auto& multiply) {
    const int64_t width = end_column - first_column;
    auto* sums = static_cast<int32_t*>(scratch(Lifetime::task, sizeof(int32_t) * rows * width));
    multiply(sums);
    for (int64_t r = 0; r < rows; ++r)
      finish_int8(sums + r * width, tiled.scales[row + r], weight_scales, epilogue, out, row + r,
                  first_column, at_most(end_column, out.columns));
  };
  const int64_t column_bytes = tiled.chunks * kChunk;
  if (x.rows <= kFewRows) {
    // Each task starts with nothing fetched, so there are few of them.
    constexpr int64_t kGroup = Tile::kMostPanels * kPanel, kTaskColumns = 1024;
    const int64_t groups = ceil_div(out.columns, kGroup);
    const int64_t tasks = at_most(round_up(ceil_div(out.columns, kTaskColumns), thread_count()), groups);
    return parallel_for(tasks, [&](int64_t task) {
      const int64_t first = groups * task / tasks * kGroup;
      const int64_t end = at_most(groups * (task + 1) / tasks * kGroup, round_up(out.columns, kPanel));
      compute(0, x.rows, first, end, [&](int32_t* sums) {
        multiply_few_rows(tiled, x.rows, packed + first * column_bytes, end - first, sums);
      });
    });
  }
  for_each_block<Tile::kRows, kPanel>(out, column_bytes, [&](int64_t row, int64_t first, int64_t end) {
    compute(row, at_most(x.rows - row, Tile::kRows), first, end, [&](int32_t* sums) {
      with_count<Tile::kRows>(x.rows - row, [&](auto rows) {
        multiply_panels<Tile, decltype(rows)::value>(tiled, row, packed, first, end, sums, epilogue.residual,
                                                     out);
      });
    });
  });
}

void dequantize(Matrix<const int32_t> sums, const float* row_scales, const float* weight_scales,
                const Epilogue& epilogue, Output out) {
  constexpr int64_t kTaskRows = 16;
  parallel_for(ceil_div(out.rows, kTaskRows), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < at_most((task + 1) * kTaskRows, out.rows); ++row)
      finish_int8(row_of(sums, row), row_scales[row], weight_scales, epilogue, out, row, 0, out.columns);
  });
}

}  // namespace
}  // namespace stapes
