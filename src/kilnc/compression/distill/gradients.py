"""Measuring the `Influence` of a model's tensors, by PyTorch's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kilnc.base.dtypes import Array
from kilnc.base.progress import Progress
from kilnc.compression.data.samples import Samples
from kilnc.compression.distill.student import Student
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.influence import Influence
from kilnc.compression.graph.network import Network, is_moderate
from kilnc.runtime.backends.torch.interpreter import torch_threads

# Pruning makes errors too large for first order, so no token or direction may count for nothing.
_LEAST_TOKEN, _LEAST_DIRECTION = 0.1, 0.02  # Of the mean.


def measure_influence(
    network: Network, tensors: Sequence[str], samples: Samples, progress: Progress
) -> dict[str, Influence]:
    """Each tensor has its features last. One whose gradients are zero or not finite is left out.

    A token counts by its gradient's length. By the square, a few tokens would decide everything.
    """
    outputs = [network.logits(name) for name in network.outputs if network.is_activation(name)]
    builder = ModelBuilder(network)
    builder.nodes += network.nodes.values()
    proto = builder.model()
    live = {name for node in proto.graph.node for name in node.output}
    tensors = [name for name in tensors if name in live]
    model = Student(proto, [*outputs, *tensors])
    random = torch.Generator().manual_seed(0)
    lengths, moments = defaultdict[str, list[Array]](list), dict[str, Tensor]()
    with torch_threads(network.threads):
        for batch in samples.with_progress(progress, "Finding what the outputs depend on"):
            values = model(batch.feeds)
            probe = torch.stack([_projected(values[name], random) for name in outputs]).sum()
            known = [name for name in tensors if values[name].requires_grad]
            if not (known and probe.requires_grad):
                return {}
            gradients = torch.autograd.grad(
                probe, [values[name] for name in known], materialize_grads=True
            )
            for name, gradient in zip(known, gradients, strict=True):
                rows = gradient.reshape(-1, gradient.shape[-1])
                length = rows.norm(dim=1, keepdim=True)
                moments[name] = moments.get(name, 0) + rows.T @ (rows / length.clamp(min=1e-30))
                lengths[name].append(length.numpy().ravel())
    return {
        name: _influence(moment.numpy(), lengths[name])
        for name, moment in moments.items()
        if moment.any() and is_moderate(moment.numpy())
    }


def _projected(output: Tensor, random: torch.Generator) -> Tensor:
    """Each row along a random direction. A shift of all logits means nothing, and is left out."""
    directions = torch.randn(torch.atleast_1d(output).shape, generator=random)
    if directions.shape[-1] > 1:
        directions -= directions.mean(-1, keepdim=True)
    return (output * torch.nn.functional.normalize(directions, dim=-1)).sum()


def _influence(moment: Array, lengths: list[Array]) -> Influence:
    moment = np.float64(moment) * len(moment) / np.trace(moment)
    directions = np.linalg.cholesky(moment + _LEAST_DIRECTION * np.eye(len(moment)))
    usual = np.sqrt(np.square(np.concatenate(lengths)).mean())
    tokens = [np.hypot(length / usual, _LEAST_TOKEN) for length in lengths]
    return Influence(directions.astype(np.float32), tokens)
