// Products on Intel's matrix unit (AMX), in strips of 16 rows by 32 columns. Only the variant with MATRIX uses them.
//
// Each output adds up runs of 32 products in rising k, so it too depends on no other row. Its rounding is not
// that of tile.h, which is why a single row goes through here as well.
#pragma once

#include <cstdlib>

#include "host.h"
#include "rounding.h"

#if defined(MATRIX)
constexpr bool HAS_MATRIX = true;
#else
constexpr bool HAS_MATRIX = false;
#endif

constexpr i64 STRIP = 16;  // rows of a matrix register
constexpr i64 RUN = 32;    // bfloat16 values in one of its rows, and the columns of a panel

enum class Kept { ROWS, PANEL, BOTH };  // in the first-level cache. The other side passes without displacing it.

// c = a @ panel, or with ADD c += a @ panel, for STRIPS strips of rows and a depth of `runs`. The panel is stored
// as panels.h says for PAIRS. `between(run)` is for work that can go on while the unit multiplies.
template <int STRIPS, bool ADD, Kept KEPT, class Between>
INLINE void multiply(float* c, i64 c_stride, const bf16* a, i64 a_stride, const bf16x2* panel, i64 runs,
                     Between between);

#if defined(MATRIX) && defined(NATIVE_BF16)
// GCC's intrinsics do not tell the compiler that these touch memory.
template <int TO, bool PASSING = false>
INLINE void load_matrix(const void* from, i64 stride) {
  if (PASSING) asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TO) : "memory");
  else asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TO) : "memory");
}

template <int FROM>
INLINE void store_matrix(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(FROM) : "memory");
}

template <int SUMS, bool ADD>
INLINE void start_matrix(const float* from, i64 stride) {
  if (ADD) load_matrix<SUMS>(from, stride);
  else asm volatile("tilezero %%tmm%c0" : : "i"(SUMS));
}

template <int SUMS, int LEFT, int RIGHT>
INLINE void madd_matrix() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

template <int STRIPS, bool ADD, Kept KEPT, class Between>
INLINE void multiply(float* c, i64 c_stride, const bf16* a, i64 a_stride, const bf16x2* panel, i64 runs,
                     Between between) {
  constexpr bool ROWS_PASS = KEPT == Kept::PANEL, PANEL_PASSES = KEPT == Kept::ROWS;
  float* const lower = c + STRIP * c_stride;
  const i64 c_bytes = c_stride * sizeof *c, a_bytes = a_stride * sizeof *a, panel_bytes = RUN * sizeof *panel;
  start_matrix<0, ADD>(c, c_bytes), start_matrix<1, ADD>(c + W, c_bytes);
  if (STRIPS > 1) start_matrix<2, ADD>(lower, c_bytes), start_matrix<3, ADD>(lower + W, c_bytes);
  for (i64 run = 0; run < runs; run++, a += RUN, panel += RUN / 2 * RUN) {
    load_matrix<4, ROWS_PASS>(a, a_bytes), load_matrix<6, PANEL_PASSES>(panel, panel_bytes), madd_matrix<0, 4, 6>();
    load_matrix<7, PANEL_PASSES>(panel + W, panel_bytes), madd_matrix<1, 4, 7>();
    if (STRIPS > 1) load_matrix<5, ROWS_PASS>(a + STRIP * a_stride, a_bytes);
    if (STRIPS > 1) madd_matrix<2, 5, 6>(), madd_matrix<3, 5, 7>();
    between(run);
  }
  store_matrix<0>(c, c_bytes), store_matrix<1>(c + W, c_bytes);
  if (STRIPS > 1) store_matrix<2>(lower, c_bytes), store_matrix<3>(lower + W, c_bytes);
}

// Registers 0 to 5 hold sums and rows, and 6 and 7 a panel.
inline void shape_matrices(i64 rows) {
  static const bool allowed = matrix_allowed();
  if (!allowed) abort();  // `pd_host_forms` would not have offered this variant
  struct { uint8_t palette = 1, unused[15] = {}; uint16_t bytes[16] = {}; uint8_t rows[16] = {}; } shape;
  std::fill_n(shape.bytes, 8, 64), std::fill_n(shape.rows, 8, STRIP), std::fill_n(shape.rows, 6, rows);
  asm volatile("ldtilecfg %0" : : "m"(shape));
}

inline void release_matrices() { asm volatile("tilerelease"); }
#else
// The same on vectors, so that any processor can test the code around it.
template <int STRIPS, bool ADD, Kept KEPT, class Between>
INLINE void multiply(float* c, i64 c_stride, const bf16* a, i64 a_stride, const bf16x2* panel, i64 runs,
                     Between between) {
  for (i64 row = 0; row < STRIPS * STRIP; row++)
    for (i64 column = 0; column < RUN; column += W) {
      Vec total = ADD ? load(c + row * c_stride + column) : Vec{};
      for (i64 k = 0; k < runs * RUN; k += 2)
        total = madd(splat(read<bf16x2>(a + row * a_stride + k)), read<Bits>(panel + k / 2 * RUN + column), total);
      store(c + row * c_stride + column, total);
    }
  for (i64 run = 0; run < runs; run++) between(run);
}

inline void shape_matrices(i64) {}
inline void release_matrices() {}
#endif

// Readies this thread's matrix registers. Torch may give them another shape between our calls.
struct MatrixUnit {
  MatrixUnit() { shape_matrices(STRIP); }
  ~MatrixUnit() { release_matrices(); }
};

// While this lives, the unit skips the rows that a lone strip lacks.
struct ShortStrips {
  const i64 rows;
  explicit ShortStrips(i64 rows) : rows(rows) {
    if (rows < STRIP) shape_matrices(rows);
  }
  ~ShortStrips() {
    if (rows < STRIP) shape_matrices(STRIP);
  }
};
