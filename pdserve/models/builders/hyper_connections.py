"""Builds the hyper-connections around a decoder's blocks, and those at its two ends."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from pdserve.kernels.hyper import HyperConnection
from pdserve.layers.decoder import Decoder
from pdserve.layers.hyper_connections import HyperEmbedding, HyperLMHead
from pdserve.models.builders.weights import WeightLoader


def build_block_connection(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> HyperConnection:
    """A block has three kinds of gate: to read the streams, to add to them, and to mix them."""
    num_streams = config.hc_mult
    return _read_connection(config, weights, prefix, [num_streams, num_streams, num_streams**2])


def with_streams(decoder: Decoder, config: SimpleNamespace, weights: WeightLoader, head_prefix: str) -> Decoder:
    """The decoder with an embedding that starts `hc_mult` streams, and an LM head that ends them."""
    decoder = replace(decoder, residual_streams=config.hc_mult)
    if decoder.embedding is not None:
        decoder = replace(decoder, embedding=HyperEmbedding(**vars(decoder.embedding), num_streams=config.hc_mult))
    if decoder.lm_head is not None:
        connection = _read_connection(config, weights, head_prefix, [config.hc_mult])
        decoder = replace(decoder, lm_head=HyperLMHead(**vars(decoder.lm_head), connection=connection))
    return decoder


def _read_connection(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, gates_of_each_kind: list[int]
) -> HyperConnection:
    """The checkpoint has one scale for each kind of gate."""
    num_gates = sum(gates_of_each_kind)
    scales = weights.read_float32(f"{prefix}.scale", (len(gates_of_each_kind),))
    return HyperConnection(
        num_streams=config.hc_mult,
        weight=weights.read_float32(f"{prefix}.fn", (num_gates, config.hc_mult * config.hidden_size)),
        scale=torch.cat([scale.expand(count) for scale, count in zip(scales, gates_of_each_kind, strict=True)]),
        bias=weights.read_float32(f"{prefix}.base", (num_gates,)),
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        sinkhorn_iters=config.hc_sinkhorn_iters,
    )
