"""The steps that schedules are made of. Each names what it acts on, and checks its legality."""

from kilnc.compiler.schedule.steps.gpu import Bind, Pad, Pipeline
from kilnc.compiler.schedule.steps.loops import (
    Fuse,
    Parallelize,
    Reorder,
    RFactor,
    Split,
    Tensorize,
    Unroll,
    Vectorize,
)
from kilnc.compiler.schedule.steps.online_softmax import OnlineSoftmax
from kilnc.compiler.schedule.steps.split_softmax import SplitSoftmax
from kilnc.compiler.schedule.steps.stages import (
    CacheRead,
    CacheWrite,
    ComputeAt,
    Inline,
    Prefetch,
    SplitReduction,
    StoreAs,
    Stream,
)
from kilnc.compiler.schedule.steps.step import Step

__all__ = [
    "Bind",
    "CacheRead",
    "CacheWrite",
    "ComputeAt",
    "Fuse",
    "Inline",
    "OnlineSoftmax",
    "Pad",
    "Parallelize",
    "Pipeline",
    "Prefetch",
    "RFactor",
    "Reorder",
    "Split",
    "SplitReduction",
    "SplitSoftmax",
    "Step",
    "StoreAs",
    "Stream",
    "Tensorize",
    "Unroll",
    "Vectorize",
]
