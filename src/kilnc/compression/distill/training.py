"""The training loop. It returns the student with the lowest loss on the held-out samples."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError, KilnWarning, ModelError
from kilnc.base.progress import Progress
from kilnc.compression.config.rules import Rule
from kilnc.compression.data.samples import Arrays, Samples
from kilnc.compression.distill.batches import Step, TrainingBatches
from kilnc.compression.distill.losses import Losses, Options
from kilnc.compression.distill.student import Student
from kilnc.compression.graph.execution import Probe
from kilnc.compression.graph.network import Network
from kilnc.compression.storage.checkpoints import Checkpoints, StageResult
from kilnc.measure.timer import time_once
from kilnc.runtime.backends.torch.interpreter import torch_threads

_EPOCHS, _MIN_STEPS = 16, 300
_RELATIVE_RATE = 0.06  # Times a tensor's RMS, over the square root of its layer's width.
_MIN_RMS = 0.02  # A bias that is all zeros must move too.
_SGD_RATE = 1e-2
_WARM_UP = 0.05  # The share of the run in which the learning rate rises.
_MIN_SHARE = 1e-3  # Of the largest inner loss.
_INNER_WEIGHT = 50  # Of all inner losses against the outputs', which would soon overfit.


@dataclass
class Summary:
    before: float  # The held-out loss.
    after: float
    steps: int = 0
    seconds: float = 0
    diverged: bool = False


class Trainer:
    def __init__(
        self,
        teacher: Network,
        student: onnx.ModelProto,
        masks: Mapping[str, tuple[Array, int]],
        losses: Losses,
        options: Options,
        samples: Samples,
    ) -> None:
        """`masks` says which slices of the teacher's tensors the student still has."""
        self._losses, self._options, self._masks = losses, options, masks
        self._threads = teacher.threads
        self._batches = TrainingBatches(samples, teacher, options.batch_size)
        tensors = [*losses.outputs, *losses.inner]
        shapes = {} if self._batches.can_stack else samples.shapes
        self._teacher = Probe(teacher, [(name, -1) for name in tensors], shapes)
        self._student = Student(student, tensors)
        if not self._student.weights:
            raise ModelError("There is nothing to distil: no layer's weights are initializers.")
        self._optimizer = self._make_optimizer()
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def _make_optimizer(self) -> torch.optim.Optimizer:
        options, student = self._options, self._student

        def rate(name: str) -> float:
            scale = student.scales.get(name, 1)
            if options.optimizer == "sgd":
                return (options.learning_rate or _SGD_RATE) / scale**2
            weight = student.weights[name].detach()
            rms = max(float(weight.square().mean().sqrt()) * scale, _MIN_RMS)
            width = weight.numel() ** (1 / min(weight.ndim, 2))
            return (options.learning_rate or _RELATIVE_RATE * rms / math.sqrt(width)) / scale

        groups = [{"params": [x], "lr": rate(name)} for name, x in student.weights.items()]
        if options.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, weight_decay=options.weight_decay)
        return torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    def _terms(self, feeds: Arrays) -> Tensor:
        """The loss of the outputs, followed by the loss of each inner tensor."""
        teacher, student = self._teacher(feeds), self._student(feeds)

        def term(name: str, rule: Rule) -> Tensor:
            target = teacher[name, -1]
            target = target.compress(*self._masks[name]) if name in self._masks else target
            if target.shape != student[name].shape:
                raise ConfigurationError(f"{rule.origin}: pruning reshapes {name!r}. Skip it.")
            loss = rule(student[name], torch.from_numpy(target))
            if not isinstance(loss, Tensor) or loss.ndim:
                raise rule.must_return("a scalar PyTorch tensor", loss)
            return loss

        outputs = torch.stack(list(itertools.starmap(term, self._losses.outputs.items()))).sum()
        return torch.stack([outputs, *itertools.starmap(term, self._losses.inner.items())])

    def _held_out(self) -> Array:
        stacks = self._batches.held_out
        with torch.no_grad():
            terms = [self._terms(self._batches.feeds(stack)).numpy() for stack in stacks]
        return np.average(terms, 0, list(map(self._batches.count, stacks)))

    def _step(self, step: Step, summary: Summary, shares: Tensor, done: float) -> None:
        """One optimizer step. If the loss or a gradient is not finite, it only flags `summary`."""
        self._optimizer.zero_grad()
        random, summary.steps = np.random.default_rng(summary.steps), summary.steps + 1
        total, loss = sum(map(self._batches.count, step)), 0.0
        for stack in step:
            feeds = self._batches.mixed(stack, self._options.mixing, random)
            part = self._terms(feeds) @ shares * (self._batches.count(stack) / total)
            part.backward()
            loss += float(part.detach())
        gradients = (x.grad for x in self._student.weights.values() if x.grad is not None)
        summary.diverged = not math.isfinite(loss + sum(float(x.sum()) for x in gradients))
        if summary.diverged:
            return
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        self._optimizer.step()

    def train(self, checkpoints: Checkpoints, progress: Progress) -> StageResult:
        with torch_threads(self._threads):
            summary = self._train(checkpoints, progress)
        if summary.diverged:
            warnings.warn(
                f"The loss turned NaN or infinite after {summary.steps} steps, so distillation has "
                "stopped and keeps the last good weights. Try a lower `learning_rate`.",
                KilnWarning,
                stacklevel=2,
            )
        return self._student.model(), asdict(summary)

    def _train(self, checkpoints: Checkpoints, progress: Progress) -> Summary:
        options, student, initial = self._options, self._student, self._held_out()
        # Each term is normalized by its initial value. Before the first change, that is only noise.
        norms = np.maximum(
            initial, [0] + [_MIN_SHARE * max(initial[1:], default=0)] * len(initial[1:])
        )
        counts = [1] + [(len(initial) - 1) / _INNER_WEIGHT] * (len(initial) - 1)
        shares = torch.tensor(np.float32((norms > 1e-12) / np.maximum(norms * counts, 1e-12)))
        epoch = len(self._batches.epoch(0))
        steps = epoch * options.epochs if options.epochs else max(epoch * _EPOCHS, _MIN_STEPS)
        loss = float(initial @ shares.numpy())
        summary, best = Summary(loss, loss), student.snapshot()
        if saved := checkpoints.load("training"):
            summary, best = Summary(**saved[0]), self._resume(saved[1])

        def validate(is_last: bool) -> None:
            if (loss := float(self._held_out() @ shares.numpy())) < summary.after:
                summary.after = loss
                best.update(student.snapshot())
            summary.diverged |= not math.isfinite(loss)
            if not (is_last or summary.diverged):
                checkpoints.save("training", asdict(summary), self._state(best))

        for step in itertools.islice(self._batches.forever(), summary.steps, steps):
            done = max((summary.steps + 0.5) / steps, summary.seconds / options.max_seconds)
            progress("Distilling", min(int(done * steps), steps), steps)
            summary.seconds += time_once(partial(self._step, step, summary, shares, min(done, 1)))
            is_last = summary.steps == steps or summary.seconds >= options.max_seconds
            if is_last or summary.diverged or summary.steps % options.save_step == 0:
                summary.seconds += time_once(partial(validate, is_last))
            if is_last or summary.diverged:
                break
        student.restore(best)
        return summary

    def _state(self, best: Arrays) -> Arrays:
        """The current and best weights and the optimizer's state, keyed "<number> <part>"."""
        arrays: Arrays = {}
        for number, (name, weight) in enumerate(self._student.weights.items()):
            state = {"now": weight.detach(), **self._optimizer.state[weight]}
            arrays |= {f"{number} {key}": x.numpy() for key, x in state.items() if x is not None}
            arrays[f"{number} best"] = best[name]
        return arrays

    def _resume(self, arrays: Arrays) -> Arrays:
        best, now = {}, {}
        for number, (name, weight) in enumerate(self._student.weights.items()):
            state = {key.split()[1]: x for key, x in arrays.items() if key.startswith(f"{number} ")}
            best[name], now[name] = state.pop("best"), state.pop("now")
            self._optimizer.state[weight] = {key: torch.tensor(x) for key, x in state.items()}
        self._student.restore(now)
        return best
