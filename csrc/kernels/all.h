// All kernels, for one instruction set. The including file first defines STAPES_LANES (floats in a vector)
// and STAPES_REGISTERS, and afterwards the primitives that vector.h declares and an int8 tile.
#pragma once

#include "attention.h"
#include "conformer.h"
#include "convolution.h"
#include "float_linear.h"
#include "int8_linear.h"
#include "lstm.h"
#include "paged_attention.h"
#include "relative_attention.h"
#include "rowwise.h"

namespace stapes {
namespace {

template <class Tile>
constexpr Kernels make_kernels(const char* name, Attention attention_16_bit = attention<FloatHead>,
                               Attention attention_8_bit = attention<FloatHead>) {
  return {name,
          Tile::kVectors * kLanes,
          kFloatPanel,
          kConvolutionPanel,
          quantize_weight,
          pack_int8<Tile>,
          int8_linear<Tile>,
          quantize_matrix<true>,
          dequantize,
          float_linear,
          serial_float_linear,
          lstm,
          attention<FloatHead>,
          attention_16_bit,
          attention_8_bit,
          write_cache,
          paged_attention,
          gated_silu,
          rotate_heads,
          depthwise,
          relative_attention,
          gated_depthwise,
          halve,
          halve_twice,
          lstm_cell,
          bidirectional_lstm,
          convolution};
}

}  // namespace
}  // namespace stapes
