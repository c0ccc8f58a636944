"""What every kernel set does with a number that does not fit its type: it makes a NaN, and never clamps.

A NaN reaches the logits of each token that depends on it, on every rank and stage, and the request then fails.

In the KV cache, only keys hold NaN. A token whose key or value does not fit gets a *poisoned key*: zeros, and then
one NaN. A value that does not fit is stored as zeros. Attention overwrites the scores of masked keys, but it multiplies
masked values by zero. So a NaN in a value would spread to earlier tokens, whose pages other requests may share.

float16 also has a smallest step, of 2**-24, so small numbers lose their digits. That changes an answer only if
something large multiplies them. For keys that is the query, so a query must fit float16 as well: each of its numbers
then adds an error of at most 2**-9 to a score. For values it is a weight, which start-up checks:
see `models/loading/range_checks.py`.

FP8 ends at 448, and its smallest step is 2**-9. `models/loading/fp8_cache.py` scales a model's numbers into that
range, and checks that they are not tiny.
"""

import torch
from torch import Tensor

NARROW_KV_DTYPES = (torch.float16, torch.float8_e4m3fn)
"""The types that have less range than float32."""


def rows_fit(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether each row is finite and within the range of `dtype`. The last dimension is kept, with a size of 1."""
    return (x.abs() <= torch.finfo(dtype).max).all(-1, keepdim=True)


def downcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`, with NaN for each number that is too large."""
    if x.dtype is dtype:
        return x
    wide = x.float()
    return wide.where(wide.abs() <= torch.finfo(dtype).max, torch.nan).to(dtype)


def guarded_queries(queries: Tensor, pool_dtype: torch.dtype) -> Tensor:
    """The queries, with NaN for each that is too large to multiply the keys of a float16 or FP8 cache."""
    if pool_dtype not in NARROW_KV_DTYPES:
        return queries
    return queries.where(rows_fit(queries, torch.float16), torch.nan)


def keys_or_poison(keys: Tensor, fit: Tensor) -> Tensor:
    """The keys, with a poisoned one wherever `fit` is false."""
    poisoned = keys.new_zeros(keys.shape[-1])
    poisoned[-1] = torch.nan
    return keys.where(fit, poisoned)
