// What this processor and its operating system can run.
#pragma once

#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Features are read directly, since older compilers do not know these by name.
inline bool has_bf16() {
  unsigned features = 0, unused;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 5 & 1;
}

// Linux lends the matrix registers only to a process that has asked for them.
inline bool matrix_allowed() {
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return features >> 22 & 1 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

// Whether this host has an instruction for the dot products of int8_dot.h, at this library's vector width.
EXPORT int pd_int8_dot() {
#if defined(NATIVE_AVX512)
  return __builtin_cpu_supports("avx512vnni") != 0;
#elif defined(NATIVE_AVX2) && !defined(NO_AVX_VNNI)
  unsigned features = 0, unused;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;  // AVX-VNNI
#elif defined(NATIVE_NEON)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return 0;
#endif
}

// The variants that suit this host, as a bit for each of ISA_VARIANTS in ../library.py.
EXPORT int pd_host_forms() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0b1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return 0b11;
  if (!has_bf16() || !__builtin_cpu_supports("avx512vnni")) return 0b111;
  // Intel's vectors multiply bfloat16 at half the speed of float32.
  return 0b111 | __builtin_cpu_is("amd") << 3 | matrix_allowed() << 4;
#else
  return 0b1;
#endif
}
