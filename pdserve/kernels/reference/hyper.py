"""The reference kernels of hyper-connections."""

import torch
from torch import Tensor

from pdserve.kernels.hyper import HyperConnection, HyperKernels


class ReferenceHyper(HyperKernels):
    def expand(self, x: Tensor, num_streams: int) -> Tensor:
        return x.repeat(1, num_streams)

    def gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        count = connection.num_streams
        eps = connection.eps
        normed = streams * torch.rsqrt(streams.square().mean(1, keepdim=True) + connection.norm_eps)
        logits = normed @ connection.weight.T * connection.scale + connection.bias
        pre = logits[:, :count].sigmoid() + eps
        if logits.shape[1] == count:
            return pre
        post = 2 * logits[:, count : 2 * count].sigmoid()
        comb = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + eps
        for iteration in range(connection.sinkhorn_iters):
            if iteration:
                comb /= comb.sum(2, keepdim=True) + eps
            comb /= comb.sum(1, keepdim=True) + eps
        return torch.cat([pre, post, comb.flatten(1)], dim=1)

    def collapse(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        return (gates[:, :num_streams, None] * torch.unflatten(streams, 1, (num_streams, -1))).sum(1)

    def combine(self, x: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
        count = streams.shape[1] // x.shape[1]
        post = gates[:, count : 2 * count, None]
        comb = torch.unflatten(gates[:, 2 * count :], 1, (count, count))
        return (post * x[:, None] + comb.mT @ torch.unflatten(streams, 1, (count, -1))).flatten(1)
