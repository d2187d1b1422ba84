// Choosing the kernels for this processor, when a file is opened.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "failure.h"
#include "kernels.h"

namespace mattekd {

const Kernels& choose_kernels() {
  std::vector<const Kernels*> usable{&portable_kernels};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    usable.push_back(&avx2_kernels);
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vpopcntdq"))
    usable.push_back(&avx512_kernels);
#elif defined(__aarch64__)
  usable.push_back(&neon_kernels);
#endif
  const char* wanted = getenv("MATTEKD_KERNELS");
  if (!wanted || !*wanted) return *usable.back();
  std::string names;
  for (const Kernels* kernels : usable) {
    if (!strcmp(kernels->name, wanted)) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw Failure{MATTEKD_BAD_ARGUMENT, "MATTEKD_KERNELS is " + std::string(wanted) +
                                          ", and this processor runs " + names + "."};
}

}  // namespace mattekd
