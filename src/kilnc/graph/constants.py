"""Computing constants at compile time, with the same kernels as everything else.

A weight's transposes, its folded batch norm and the reorder that packs it fuse into one kernel,
which writes straight into the model's weights.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from kilnc import dims
from kilnc.dtypes import Array
from kilnc.errors import InputError, ModelError
from kilnc.graph.calls import KernelLibrary
from kilnc.graph.fusion import fuse
from kilnc.graph.layouts import Placement
from kilnc.graph.nodes import Constant, Graph, Node, Operation
from kilnc.kernels import Kernel, LoadedKernel
from kilnc.layout import Layout, Tag, reorder
from kilnc.runtime import abi
from kilnc.target import find_target

_HUGE_PAGE = 2 << 20


@dataclass
class Evaluator:
    threads: int
    loaded: dict[Kernel, LoadedKernel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.library = KernelLibrary(find_target("host", self.threads))

    def value(self, node: Node) -> Array:
        result = _empty(node)
        self.write(node, Tag.plain(node.rank), result)
        return result

    def write(self, node: Node, tag: Tag, out: Array) -> None:
        """Fill `out`, a contiguous buffer, with `node` in format `tag`."""
        if isinstance(node, Constant) and tag == Tag.plain(node.rank):
            np.copyto(out.reshape(-1), node.read().reshape(-1))
            return
        root = Operation(reorder, (node,), (("tag", tag),))
        graph, placement = Graph((), {"": root}), Placement()
        buffers: dict[Node, Array] = {root: out}

        def buffer(part: Node) -> Array:
            if part not in buffers:
                stored = part.read() if isinstance(part, Constant) else _empty(part)
                buffers[part] = np.require(stored, requirements=("C_CONTIGUOUS", "ALIGNED"))
            return buffers[part]

        for call in self.library.calls(fuse(graph, placement, constants=True), placement):
            if call.kernel not in self.loaded:
                self.loaded[call.kernel] = LoadedKernel(call.kernel)
            try:
                self.loaded[call.kernel](*map(buffer, call.arguments))
            except InputError as error:
                names = [
                    name
                    for part in call.operations
                    if part.instance.lookups
                    for name in part.origins
                ]
                raise ModelError(f"Node {' or '.join(map(repr, names))}: {error}") from None


def _empty(node: Node) -> Array:
    return np.empty([dims.typical(extent) for extent in node.shape], node.dtype.numpy)


def pack_weights(
    wanted: Iterable[tuple[Node, Layout]], evaluator: Evaluator
) -> tuple[memoryview, dict[tuple[Node, Layout], int]]:
    """One block with each constant in each layout, in the order of use; and their offsets."""
    offsets: dict[tuple[Node, Layout], int] = {}
    total = 0
    for node, layout in dict.fromkeys(wanted):
        offsets[node, layout] = total
        total += dims.typical(dims.round_up(layout.bytes(node.dtype), abi.ALIGNMENT))
    weights = _allocate(total)
    for (node, layout), offset in offsets.items():
        part = weights[offset : offset + dims.typical(layout.bytes(node.dtype))]
        evaluator.write(node, layout.tag, part.view(node.dtype.numpy))
    return weights.data, offsets


def _allocate(size: int) -> Array:
    """Zeroed, and in huge pages where the system has them: weights are streamed on every call."""
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise ModelError(
            f"The model's constants need {size} bytes, which do not fit in memory."
        ) from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]
