#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace stapes {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

namespace {

struct Supported {
  const Kernels* list[4] = {};

  Supported() {
    const Kernels** next = list;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      *next++ = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) *next++ = &avx2_kernels;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = &neon_kernels;
#elif defined(__aarch64__) && defined(__APPLE__)
    *next++ = &neon_kernels;
#endif
    *next = &portable_kernels;
  }
};

}  // namespace

const Kernels* const* supported_kernels() {
  static const Supported supported;
  return supported.list;
}

}  // namespace stapes
