"""Compiles the kernels for quantized weights at a real model's sizes, and prints what each became as a line of JSON.

Usage: python -m tests.support.quantized_builds CAPABILITY [KIND USE]...
"""

import json
import sys
from dataclasses import replace

import torch

from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.mla.ops import multiply_each_head
from pdserve.kernels.cuda.moe.grouped_gemm import GroupedGemm
from pdserve.kernels.weights import Activation
from tests.support.compiling import META, compile_launches, spilled_bytes, tensor_core_instructions
from tests.support.meta_steps import NoWaiting
from tests.support.quantized_weights import random_quantized

EXPERTS, TOP_K, HEADS = 32, 4, 16


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def packed(kernels, kind, rows, columns, activation=Activation.NONE, dtype=torch.bfloat16):
    row = random_quantized(kind, 1, columns)
    tensors = {name: empty(rows, *each.shape[1:], dtype=each.dtype) for name, each in row.tensors.items()}
    return kernels.pack(replace(row, **tensors), dtype, empty(rows), activation)


def linear(rows, has_residual=False, dtype=torch.bfloat16):
    def prepare(kernels, kind):
        weight = packed(kernels, kind, 4096, 14336, Activation.NONE if has_residual else Activation.SWIGLU, dtype)
        residual = empty(rows, 4096, dtype=torch.float32) if has_residual else None
        return lambda: kernels.linear(empty(rows, 14336), weight, residual)

    return prepare


def experts(rows):
    """At gpt-oss's sizes, which are no multiple of 128."""

    def prepare(kernels, kind):
        stack = kernels.moe.stack_weights([packed(kernels, kind, 5760, 2880, Activation.CLAMPED_SWIGLU)], EXPERTS)
        routes = empty(rows, 2 * TOP_K, dtype=torch.float32)
        return lambda: GroupedGemm(kernels.target, routes, 0, EXPERTS).matmul(empty(rows, 2880), stack)

    return prepare


def heads(kernels, kind):
    stack = kernels.moe.stack_weights([packed(kernels, kind, 128, 512)], HEADS)
    return lambda: multiply_each_head(kernels.target, empty(8, HEADS, 512), stack, empty(8, HEADS, 128))


def embedding(kernels, kind):
    table = packed(kernels, kind, 128256, 4096)
    return lambda: kernels.embed(empty(8, dtype=torch.int32), table)


USES = {
    "decode": linear(1),
    "batched decode": linear(64),
    "short prefill": linear(256),
    "prefill": linear(8192, has_residual=True),
    "gated prefill": linear(8192),
    "float32": linear(300, dtype=torch.float32),
    "experts' decode": experts(1),
    "experts' short prefill": experts(256),
    "experts' prefill": experts(8192),
    "heads": heads,
    "embedding": embedding,
}


def main(capability, *words):
    launched = []
    target, _ = compile_launches(int(capability), launched.append)
    kernels = TritonKernels(target, torch.bfloat16)
    for kind, use in zip(words[::2], words[1::2], strict=True):
        call = USES[use](kernels, kind)
        launched.clear()
        with NoWaiting():
            call()
        build = {
            "kind": kind,
            "use": use,
            "kernels": [kernel.name for kernel in launched],
            "instructions": [name for kernel in launched for name in tensor_core_instructions(kernel)],
            "spilled_bytes": sum(map(spilled_bytes, launched)),
            "flushes_subnormals": any("mul.ftz" in kernel.asm["ptx"] for kernel in launched),
        }
        print(json.dumps(build), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
