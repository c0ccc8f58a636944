// One library of CPU kernels for one vector width. It needs neither Python nor torch.
//
// A kernel takes a struct of 8-byte fields, which ../kernels.py fills in the same order. Row
// counts are pointers, so that a recorded list of calls can be replayed for any batch.
#include "attention.h"
#include "compressed_attention.h"
#include "compressor.h"
#include "conv1d.h"
#include "moe.h"
#include "gated_norm.h"
#include "hyper.h"
#include "indexer.h"
#include "mla.h"
#include "linear.h"
#include "elementwise.h"
#include "sampling.h"
#include "ssm_scan.h"

struct Call {
  void (*kernel)(Threads&, const void*);
  const void* arguments;
};

EXPORT int pd_lanes() { return W; }
EXPORT int pd_pairs() { return PAIRED<Bfloat>; }
EXPORT int pd_compresses_panels() { return COMPRESSES_PANELS; }
EXPORT int pd_matrix() { return HAS_MATRIX; }
EXPORT Threads* pd_start(int count) { return new Threads(count); }
EXPORT void pd_stop(Threads* threads) { delete threads; }

EXPORT void pd_run(Threads& threads, const Call* calls, i64 from, i64 to) {
  FlushSubnormals flush;
  MatrixUnit unit;
  for (i64 i = from; i < to; i++) calls[i].kernel(threads, calls[i].arguments);
}
