// The types in which weights and the pool are stored. Arithmetic is in float32 for all of them.
#pragma once

#include "vector.h"

namespace stapes {
namespace {

struct Float32 {
  using Element = float;
  static STAPES_INLINE Floats read(const float* from) { return load(from); }
  static STAPES_INLINE Floats narrow(Floats x) { return x; }
};

struct Float16 {
  using Element = uint16_t;
  static STAPES_INLINE Floats read(const uint16_t* from) { return from_float16(load<Halves>(from)); }
  static STAPES_INLINE Halves narrow(Floats x) { return to_float16(x); }
};

struct BFloat16 {
  using Element = uint16_t;
  static STAPES_INLINE Floats read(const uint16_t* from) { return (Floats)(widen(load<Halves>(from)) << 16); }
  static STAPES_INLINE Halves narrow(Floats x) {
    const Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves);
  }
};

// Whole numbers, which whoever reads or writes them must scale.
struct Int8 {
  using Element = int8_t;
  static STAPES_INLINE Floats read(const int8_t* from) { return to_floats(load_int8(from)); }
};

template <class Format>
constexpr bool kIsScaled = sizeof(typename Format::Element) == 1;

template <class Body>
STAPES_INLINE void with_storage(Storage storage, const Body& body) {
  if (storage == Storage::float32)
    body(Float32{});
  else if (storage == Storage::float16)
    body(Float16{});
  else
    body(BFloat16{});
}

template <class Body>
STAPES_INLINE void with_pool_storage(Storage storage, const Body& body) {
  if (storage == Storage::int8)
    body(Int8{});
  else
    with_storage(storage, body);
}

}  // namespace
}  // namespace stapes
