// Vector types and arithmetic for the width that the including isa/ file sets in STAPES_LANES.
//
// Everything under kernels/ has internal linkage and uses no standard-library function templates.
// Otherwise the linker could keep one instruction set's copy of a function for all of them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../kernels.h"
#include "../parallel.h"

#define STAPES_INLINE inline __attribute__((always_inline))
#define STAPES_PRAGMA(words) _Pragma(#words)
#define STAPES_UNROLL_BY(count) STAPES_PRAGMA(GCC unroll count)
#define STAPES_UNROLL STAPES_UNROLL_BY(32)

namespace stapes {
namespace {

constexpr int kLanes = STAPES_LANES;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// Each instruction set defines these.
STAPES_INLINE Floats multiply_add(Floats a, Floats b, Floats c);
STAPES_INLINE Bits widen(Halves halves);
STAPES_INLINE Floats from_float16(Halves halves);
STAPES_INLINE Halves to_float16(Floats floats);
STAPES_INLINE Ints load_int8(const int8_t* from);
STAPES_INLINE void store_int8(int8_t* to, Ints values);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t at_most(int64_t a, int64_t limit) { return a < limit ? a : limit; }
constexpr int64_t at_least(int64_t a, int64_t limit) { return a > limit ? a : limit; }

template <class T>
STAPES_INLINE T* row_of(const Matrix<T>& matrix, int64_t row) {
  return matrix.data + row * matrix.stride;
}

template <class Vector = Floats>
STAPES_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
STAPES_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Reads up to `count` lanes and leaves the rest zero.
template <class Vector = Floats>
STAPES_INLINE Vector load_some(const void* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load<Vector>(from);
  Vector vector = {};
  std::memcpy(&vector, from, 4 * count);
  return vector;
}

STAPES_INLINE void store_some(float* to, Floats vector, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, vector);
  const Floats copy = vector;
  std::memcpy(to, &copy, 4 * count);
}

// Asks for `Count` elements from from[first] on. They may lie past the array's end.
template <int Count, class Element>
STAPES_INLINE void prefetch_span(const Element* from, int64_t first = 0) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + first * sizeof(Element);
  STAPES_UNROLL
  for (size_t i = 0; i < Count * sizeof(Element); i += 64)
    __builtin_prefetch(reinterpret_cast<void*>(start + i));
}

STAPES_INLINE Floats splat(float value) { return value - Floats{}; }
STAPES_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
STAPES_INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
// Both give `b` where either is NaN.
STAPES_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
STAPES_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

using AllLanes = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
STAPES_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
STAPES_INLINE Ints lane_numbers() { return lane_numbers(AllLanes{}); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class Vector, int... Lane>
STAPES_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}
template <int Distance, class Vector>
STAPES_INLINE Vector swap_lanes(Vector x) {
  return swap_lanes<Distance>(x, AllLanes{});
}

template <int Distance, bool Upper, class Vector, int... Lane>
STAPES_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  constexpr int kShift = Upper ? Distance : 0;
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane & Distance ? kLanes - Distance : 0) + Lane + kShift...);
#else
  return __builtin_shuffle(a, b, Ints{(Lane & Distance ? kLanes - Distance : 0) + Lane + kShift...});
#endif
}

template <int Distance = 1>
STAPES_INLINE void transpose(Floats (&square)[kLanes]) {
  STAPES_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Floats a = square[i], b = square[i | Distance];
    square[i] = interleave<Distance, false>(a, b, AllLanes{});
    square[i | Distance] = interleave<Distance, true>(a, b, AllLanes{});
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(square);
}

// Calls write(j, vector) with lane j of read(0), read(1) and so on.
template <class Read, class Write>
STAPES_INLINE void transpose(const Read& read, const Write& write) {
  Floats square[kLanes];
  STAPES_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = read(i);
  transpose(square);
  STAPES_UNROLL
  for (int j = 0; j < kLanes; ++j) write(j, square[j]);
}

// Every lane gets the sum of the lanes that lie a multiple of Distance from it.
template <int Distance = 1, class Vector>
STAPES_INLINE Vector sum_lanes(Vector x) {
  if constexpr (Distance < kLanes)
    return sum_lanes<2 * Distance>(x + swap_lanes<Distance>(x));
  else
    return x;
}

template <int Distance = 1>
STAPES_INLINE float largest_lane(Floats x) {
  if constexpr (Distance < kLanes)
    return largest_lane<2 * Distance>(larger(x, swap_lanes<Distance>(x)));
  else
    return x[0];
}

// Adding this to a small float leaves the nearest integer in its low bits.
constexpr float kRounder = 12582912.0f;

STAPES_INLINE Ints round_to_ints(Floats x) { return (Ints)((Bits)(x + kRounder) - (Bits)splat(kRounder)); }

template <int Terms>
STAPES_INLINE Floats polynomial(Floats x, const float (&highest_first)[Terms]) {
  Floats sum = splat(highest_first[0]);
  STAPES_UNROLL
  for (int i = 1; i < Terms; ++i) sum = multiply_add(sum, x, splat(highest_first[i]));
  return sum;
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x < 128, within 2e-7 relatively, or 1e-4 if Coarse. NaN stays NaN. The floor keeps results, and
// products with them, clear of subnormal numbers, which are slow.
template <bool Coarse = false>
STAPES_INLINE Floats power_of_two(Floats x) {
  x = larger(splat(-80.0f), x);
  const Floats rounded = x + (kRounder + 127.0f);
  const Floats fraction = x - (rounded - (kRounder + 127.0f)), whole = (Floats)((Bits)rounded << 23);
  if constexpr (Coarse) return polynomial(fraction, {0.0550089f, 0.2422110f, 0.6932829f, 1.0f}) * whole;
  return polynomial(fraction,
                    {0.00132647423f, 0.00967151798f, 0.0555073376f, 0.24022242f, 0.693146978f, 1.0f}) *
         whole;
}

STAPES_INLINE Floats sigmoid(Floats x) {
  const Floats decay = power_of_two(-magnitude(x) * kLog2E);
  return (x < 0 ? decay : splat(1.0f)) / (decay + 1.0f);
}

// x * Phi(x), within 1e-6. The polynomial is a minimax fit of log2 of the normal tail on [0, 6].
STAPES_INLINE Floats gelu(Floats x) {
  const Floats distance = smaller(splat(6.0f), magnitude(x));
  const Floats tail = power_of_two(polynomial(distance, {-0.000476966195f, 0.00711324558f, -0.0519093278f,
                                                         -0.459887683f, -1.15084639f, -1.00002658f}));
  return multiply_add(-distance, tail, larger(Floats{}, x));
}

// Calls body(Count<n>{}) for an n in [1, Most] that is known only at run time.
template <int N>
struct Count {
  static constexpr int value = N;
};
template <int Most, class Body>
STAPES_INLINE void with_count(int64_t n, const Body& body) {
  if (n >= Most)
    body(Count<Most>{});
  else if constexpr (Most > 1)
    with_count<Most - 1>(n, body);
}

}  // namespace
}  // namespace stapes
