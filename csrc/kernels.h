// The contract between the bindings and the kernels, which are compiled once per instruction set.
// Kernels trust their arguments: python/ checks shapes and bounds.
#pragma once

#include <cstdint>

namespace stapes {

// Int8 rows are zero-padded to a multiple of this and rotated in blocks of this.
constexpr int64_t kRotationBlock = 128;
// Tokens in one page of the key/value pool.
constexpr int64_t kPageTokens = 64;
// Head sizes must be a multiple of this.
constexpr int64_t kHeadMultiple = 16;
// The rows of a stem's filters: nine taps, frame by frame, and then the bias.
constexpr int kFilterRows = 10;
// The columns that a table of relative positions must have to spare at each end, for whole tiles.
constexpr int64_t kSparePositions = 32;

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;
};
using Input = Matrix<const float>;
using Output = Matrix<float>;

// What happens to a row on its way to int8.
struct Prologue {
  bool normalize = false;  // to zero mean and unit variance
  float epsilon = 0;
  const float* channel_scale = nullptr;  // then times this
  bool centre = true;  // without, normalising leaves the mean alone and divides by the root mean square
};

enum class Activation { none, gelu, silu, relu };

// What happens to a product on its way out: activation(product + bias) + residual.
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::none;
  Input residual;
};

enum class Storage { float32, float16, bfloat16, int8 };  // int8 is for the pool only

// One layer of the pool. Per page and head, keys are [head_size][kPageTokens] and values are
// [kPageTokens][head_size], so that both products run along memory. In int8, each of these blocks is followed
// by a float for each token, which scales its key or value.
struct PagedCache {
  void* data = nullptr;  // [pages][keys, values][heads][block]
  Storage storage = Storage::float32;
  int64_t page_stride = 0, heads = 0, head_size = 0;
};

// Query row i attends to the first lengths[i] tokens on the pages listed from pages[page_starts[i]] on.
struct PagedKeys {
  const int64_t* pages = nullptr;
  const int64_t* page_starts = nullptr;
  const int64_t* lengths = nullptr;
  const float* bias = nullptr;  // optional: [pool pages][kPageTokens], added to the scores
};

// Keys, with their values and an optional bias for their scores.
struct KeyRows {
  Input k, v;
  const float* bias = nullptr;
};

// Keys that belong to no sequence. Sequence s attends to those from firsts[s] on.
struct SharedKeys {
  KeyRows rows;
  const int64_t* firsts = nullptr;  // none if there are no such keys
};

// Sequence s is rows offsets[s] to offsets[s + 1], and attends to all of itself and to its shared keys.
using Attention = void (*)(Input q, const KeyRows&, const SharedKeys&, const int64_t* offsets,
                           int64_t sequences, int64_t head_size, Output out);

struct Kernels {
  const char* name;
  // Packed weights are panels of this many output channels; the last is padded.
  int64_t int8_panel, float_panel, convolution_panel;

  void (*quantize_weight)(Input weight, const float* channel_scale, Matrix<int8_t> out, float* scales);
  void (*pack_int8)(Matrix<const int8_t> weight, int8_t* packed);
  void (*int8_linear)(Input x, const Prologue&, const int8_t* packed, const float* weight_scales,
                      const Epilogue&, Output out);

  // The two ends of int8_linear, for when another library does the product between them.
  void (*quantize_rows)(Input x, const Prologue&, Matrix<int8_t> out, float* scales);
  void (*dequantize)(Matrix<const int32_t> sums, const float* row_scales, const float* weight_scales,
                     const Epilogue&, Output out);

  // `packed` is [panels][x.columns][float_panel].
  void (*float_linear)(Input x, const void* packed, Storage, const Epilogue&, Output out);

  // These two stay on the caller's thread, so they can run beside the engine without a second pool.
  void (*serial_float_linear)(Input x, const float* packed, const Epilogue&, Output out);
  // `gates` is the inputs' share of the input, forget, cell and output gates, a row per step. `packed` is
  // the recurrent weights, as for float_linear. `state` is the hidden row and the cell row, and is updated.
  void (*lstm)(Input gates, const float* packed, Output state, Output out);

  // Where that is faster, the second may work to the precision of float16, and the third to that of int8.
  Attention attention, attention_16_bit, attention_8_bit;

  // Row i goes to slot slots[i], which is page * kPageTokens + place.
  void (*write_cache)(Input k, Input v, const int64_t* slots, const PagedCache&);
  void (*paged_attention)(Input q, const PagedCache&, const PagedKeys&, Output out);

  // silu(the first half of each row) times the second half.
  void (*gated_silu)(Input x, Output out);
  // Each row of `turns` is cosines and then sines, and as long as a head. Value i of a head turns with
  // value i + head_size / 2. With a weight, each head first goes through an RMS norm.
  void (*rotate_heads)(Input x, Input turns, const float* norm_weight, float epsilon, Output out);
  // Convolves each column with its column of `taps`, whose middle row lies on the row itself.
  void (*depthwise)(Input x, Input taps, Output out);

  // ops/backend.py describes these.
  void (*relative_attention)(Input q, Input k, Input v, Input positions, const float* position_bias,
                             const int64_t* offsets, int64_t sequences, int64_t head_size, Output out);
  void (*gated_depthwise)(Input x, Input taps, const float* bias, const int64_t* offsets, int64_t sequences,
                          Output out);
  void (*halve)(Input x, int64_t bins, Input filters, Output out);
  void (*halve_twice)(Input features, Input first_filters, Input second_filters, Output out);
  // Each row of `out` is the new hidden row, and then the new cell row.
  void (*lstm_cell)(Input gates, Input cell, Output out);
  // Sequences of `steps` rows each. `gates`, `packed` and `out` are as for lstm, forward and then backward.
  void (*bidirectional_lstm)(Input gates, const float* packed, int64_t steps, Output out);
  // Output row i reads the rows of x that row i of `sources` lists, and zeros for any that x lacks.
  // `packed` is [panels][taps][x.columns][convolution_panel]. Any residual is added before the ReLU.
  void (*convolution)(Input x, Matrix<const int64_t> sources, const float* packed, const float* bias,
                      bool relu, Input residual, Output out);
};

// The instruction sets that this build has and this CPU runs, fastest first, ending in nullptr.
const Kernels* const* supported_kernels();

}  // namespace stapes
