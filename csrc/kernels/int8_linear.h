// Int8 products. An instruction set supplies the register tile as a struct:
//
//   kRows, kVectors    the tile's size: rows of x by vectors of output channels
//   kUnsignedWeights   whether its multiply wants weights stored plus 128
//   multiply<Rows>(x, corrections, panel, chunks, sums)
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
    Ints tile[Rows][Tile::kVectors];
    Tile::template multiply<Rows>(x.values + row * x.chunks * kChunk, x.corrections + row * x.chunks,
                                  packed + (first_column + column) * x.chunks * kChunk, x.chunks, tile);
    STAPES_UNROLL
    for (int r = 0; r < Rows; ++r) {
      STAPES_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) store(sums + r * width + column + v * kLanes, tile[r][v]);
    }
  }
}

template <class Tile>
void int8_linear(Input x, const Prologue& prologue, const int8_t* packed, const float* weight_scales,
                 const Epilogue& epilogue, Output out) {
  constexpr int64_t kQuantizeRows = 12;
  const TiledRows<Tile> tiled(x);
  parallel_for(ceil_div(x.rows, kQuantizeRows), [&](int64_t task) {
    for (int64_t row = task * kQuantizeRows; row < at_most((task + 1) * kQuantizeRows, x.rows); ++row)
      tiled.fill(x, prologue, row);
  });

  for_each_block<Tile::kRows, Tile::kVectors * kLanes>(
      out, tiled.chunks * kChunk, [&](int64_t row, int64_t first_column, int64_t end_column) {
        const int64_t width = end_column - first_column;
        auto* sums = static_cast<int32_t*>(scratch(Lifetime::task, sizeof(int32_t) * Tile::kRows * width));
        with_count<Tile::kRows>(x.rows - row, [&](auto rows) {
          multiply_panels<Tile, decltype(rows)::value>(tiled, row, packed, first_column, end_column, sums,
                                                       epilogue.residual, out);
        });
        for (int64_t r = 0; r < at_most(x.rows - row, Tile::kRows); ++r)
          finish_int8(sums + r * width, tiled.scales[row + r], weight_scales, epilogue, out, row + r,
                      first_column, at_most(end_column, out.columns));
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
