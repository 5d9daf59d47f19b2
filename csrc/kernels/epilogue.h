#pragma once

#include "vector.h"

namespace stapes {
namespace {

// Writes the vector of products that starts at (row, column), or its first `count` lanes.
STAPES_INLINE void finish(Floats product, const Epilogue& epilogue, const Output& out, int64_t row,
                          int64_t column, int64_t count) {
  if (epilogue.bias) product += load_some(epilogue.bias + column, count);
  switch (epilogue.activation) {
    case Activation::none: break;
    case Activation::gelu: product = gelu(product); break;
    case Activation::silu: product *= sigmoid(product); break;
    case Activation::relu: product = larger(Floats{}, product); break;
  }
  if (epilogue.residual.data) product += load_some(row_of(epilogue.residual, row) + column, count);
  store_some(row_of(out, row) + column, product, count);
}

}  // namespace
}  // namespace stapes
