// The most that this processor can do: multiply-adds on registers alone, and reads that compute nothing.
#include "threads.h"

constexpr int CHAINS = W == 16 ? 16 : 12, STREAMS = 4;
constexpr i64 TURNS = 1 << 18;

template <class Factor>
void multiply(Threads& threads, i64 tasks, i64 turns) {
  threads.run(tasks, [=](i64) {
    Vec sums[CHAINS];
    Factor factor{};
    for (int i = 0; i < CHAINS; i++) sums[i] = splat(float(i));
    asm volatile("" : "+m"(factor));
    for (i64 turn = 0; turn < turns; turn++)
      UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = madd(factor, factor, sums[i]);
    Vec total{};
    UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
    asm volatile("" : : "m"(total));
  });
}

#if defined(MATRIX)
// Zeros would draw less power than real factors, and so run faster.
template <bool INTEGERS>
i64 multiply_matrices(Threads& threads, i64 tasks, i64 turns) {
  threads.run(tasks, [=](i64) {
    MatrixUnit unit;
    bf16 factors[STRIP * RUN];
    for (i64 i = 0; i < STRIP * RUN; i++) factors[i].bits = 0x3c00 | (i * 40503 & 0x83ff);
    load_matrix<4>(factors, 64), load_matrix<5>(factors, 64), load_matrix<6>(factors, 64), load_matrix<7>(factors, 64);
    for (i64 turn = 0; turn < turns; turn++) {
      if (INTEGERS)
        asm volatile("tdpbssd %tmm6, %tmm4, %tmm0; tdpbssd %tmm7, %tmm4, %tmm1;"
                     "tdpbssd %tmm6, %tmm5, %tmm2; tdpbssd %tmm7, %tmm5, %tmm3");
      else madd_matrix<0, 4, 6>(), madd_matrix<1, 4, 7>(), madd_matrix<2, 5, 6>(), madd_matrix<3, 5, 7>();
    }
  });
  return tasks * turns * 4 * STRIP * W * RUN * (INTEGERS ? 4 : 2);
}
#endif

EXPORT int attends_in_pairs() {
#if defined(PAIRS)
  return true;
#else
  return false;
#endif
}

// Returns how many operations it did: on pairs of bfloat16 if that is asked for, and if this form has them.
EXPORT i64 operations(int count, int pairs) {
  Threads threads(count);
  const i64 tasks = 128 * count, done = tasks * TURNS * CHAINS * W * 2;
#if defined(MATRIX)
  if (pairs) return multiply_matrices<false>(threads, tasks, TURNS / 8);
#elif defined(PAIRS)
  if (pairs) return multiply<Bits>(threads, tasks, TURNS), 2 * done;
#endif
  return multiply<Vec>(threads, tasks, TURNS), done;
}

// Adds four products of bytes to each lane of `sums`, in the fewest instructions that this processor needs.
INLINE void dot_bytes(Bits& sums, Bits bytes) {
#if LANES == 16 && defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %1, %1, %0" : "+v"(sums) : "v"(bytes));
#elif LANES == 8 && defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sums) : "x"(bytes));
#elif LANES >= 8
  Bits pairs;
  asm volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(bytes));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sums) : "w"(bytes));
#endif
}

// Returns how many operations on int8 it did, which is none if the processor has no instruction for them.
EXPORT i64 integer_operations(int count) {
  Threads threads(count);
  const i64 tasks = 128 * count;
#if defined(MATRIX)
  return multiply_matrices<true>(threads, tasks, TURNS / 8);
#elif LANES >= 8 || defined(__ARM_FEATURE_DOTPROD)
  threads.run(tasks, [](i64) {
    Bits sums[CHAINS] = {};
    const Bits factors = Bits{} + 0x1b2c3d4e;
    for (i64 turn = 0; turn < TURNS; turn++)
      UNROLL for (int i = 0; i < CHAINS; i++) dot_bytes(sums[i], factors);
  });
  return tasks * TURNS * CHAINS * W * 8;
#else
  return 0;
#endif
}

// Returns how many bytes it read.
EXPORT i64 bytes(int count, const char* memory, i64 size) {
  Threads threads(count);
  const i64 tasks = 32 * count, passes = 8, length = size / tasks / STREAMS / 64 * 64;
  threads.run(passes * tasks, [=](i64 task) {
    const char* first = memory + task % tasks * STREAMS * length;
    Bits seen[STREAMS] = {};
    for (i64 at = 0; at < length; at += 64)
      UNROLL for (int s = 0; s < STREAMS; s++) {
        __builtin_prefetch(first + s * length + at + 1024);
        UNROLL for (i64 part = 0; part < 64; part += sizeof(Bits)) seen[s] |= read<Bits>(first + s * length + at + part);
      }
    Bits all{};
    UNROLL for (int s = 0; s < STREAMS; s++) all |= seen[s];
    asm volatile("" : : "m"(all));
  });
  return passes * tasks * STREAMS * length;
}
