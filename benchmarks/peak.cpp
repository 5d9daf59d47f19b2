// Prints one thread's best rates, per second: int8, int16 and float operations, and bytes read.
// The loops only multiply, with no operand in memory. AVX2's integer sums take more instructions than that.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <sys/mman.h>

#if defined(__AVX512VNNI__)
constexpr int kBytes = 64;
#define REGISTER "v"
#define INT8 "vpdpbusd %1, %1, %0"
#define INT16 "vpdpwssd %1, %1, %0"
#define FLOAT "vfmadd231ps %1, %1, %0"
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#define REGISTER "x"
#define INT8 "vpmaddubsw %1, %1, %0"
#define INT16 "vpmaddwd %1, %1, %0"
#define FLOAT "vfmadd231ps %1, %1, %0"
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kBytes = 16;
#define REGISTER "w"
#define INT8 "sdot %0.4s, %1.16b, %1.16b"
#define INT16 "smlal %0.4s, %1.4h, %1.4h; smlal2 %0.4s, %1.8h, %1.8h"
#define FLOAT "fmla %0.4s, %1.4s, %1.4s"
#else
#error "the peak is known for AVX2, AVX-512 VNNI and Arm's dot product"
#endif

typedef int32_t Vector __attribute__((vector_size(kBytes)));

// The median, since the kernels that are held against it are not timed at their best either.
template <class Work>
double rate(double amount, const Work& work) {
  double rates[15];
  for (double& each : rates) {
    const auto start = std::chrono::steady_clock::now();
    work();
    each = amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(rates, rates + 15);
  return rates[7];
}

constexpr int kSums = 12, kTurns = 5000000;

#define OPERATIONS(instructions, element_bytes)                              \
  rate(2.0 * kBytes / element_bytes * kSums * kTurns, [] {                   \
    Vector sums[kSums] = {}, zero = {};                                      \
    for (int turn = 0; turn < kTurns; ++turn) {                              \
      _Pragma("GCC unroll 12") for (int i = 0; i < kSums; ++i) asm volatile( \
          instructions : "+" REGISTER(sums[i]) : REGISTER(zero));            \
    }                                                                        \
  })

double bytes_read() {
  constexpr size_t kSize = 256 << 20, kStreams = 4, kEach = kSize / kStreams / sizeof(Vector);
  auto* data = static_cast<Vector*>(std::aligned_alloc(2 << 20, kSize));
  madvise(data, kSize, MADV_HUGEPAGE);
  std::memset(data, 1, kSize);
  return rate(kSize, [&] {
    Vector sum = {};
    for (size_t i = 0; i < kEach; ++i)
      for (size_t stream = 0; stream < kStreams; ++stream) sum += data[stream * kEach + i];
    asm volatile("" : : REGISTER(sum) : "memory");
  });
}

int main() {
  const double int8 = OPERATIONS(INT8, 1), int16 = OPERATIONS(INT16, 2), floats = OPERATIONS(FLOAT, 4);
  std::printf("%g %g %g %g\n", int8, int16, floats, bytes_read());
}
