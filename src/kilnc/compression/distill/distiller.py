"""`Distiller`: checks early that training is possible, and imports PyTorch only then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import util

import onnx

from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnError
from kilnc.base.progress import Progress
from kilnc.compression.config.configuration import Configuration
from kilnc.compression.config.methods import DISTILLER
from kilnc.compression.data.samples import Samples
from kilnc.compression.distill.losses import Losses, Options
from kilnc.compression.graph.influence import Influence
from kilnc.compression.graph.network import Network
from kilnc.compression.storage.checkpoints import Checkpoints, StageResult


class Distiller:
    def __init__(self, teacher: Network, configuration: Configuration, samples: Samples) -> None:
        self.teacher, self.samples = teacher, samples
        self.losses = Losses(teacher, configuration.strategies(DISTILLER))
        self.options = configuration.options(DISTILLER, Options)
        if util.find_spec("torch") is None:
            raise KilnError('Distillation needs PyTorch. Run: pip install "kilnc[torch]"')
        from kilnc.compression.distill.student import check_operators

        check_operators(teacher.source)
        self.masks: Mapping[str, tuple[Array, int]] = {}  # As from `Pruner.masks`.

    def influence(
        self, tensors: Sequence[str], samples: Samples, progress: Progress
    ) -> dict[str, Influence]:
        from kilnc.compression.distill.gradients import measure_influence

        return measure_influence(self.teacher, tensors, samples, progress)

    def train(
        self, student: onnx.ModelProto, checkpoints: Checkpoints, progress: Progress
    ) -> StageResult:
        from kilnc.compression.distill.training import Trainer

        progress("Compiling", 0, 1)
        settings = self.masks, self.losses, self.options, self.samples
        return Trainer(self.teacher, student, *settings).train(checkpoints, progress)
