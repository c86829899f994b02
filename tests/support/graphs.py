"""Graphs written directly in the graph IR, and printed as one line, for before-and-after tests."""

from functools import partial

import numpy as np

from kilnc.base import dtypes
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph import Constant, Graph, Input, Operation, apply, constant


class _Operators:
    """op.relu(x) is a node. Numbers become scalar constants."""

    def __getattr__(self, name):
        return partial(self._node, getattr(ops, name))

    @staticmethod
    def _node(operator, *inputs, **attributes):
        nodes = (constant(x, inputs[0].dtype) if isinstance(x, int | float) else x for x in inputs)
        return apply(operator, *nodes, **attributes)


op = _Operators()


def tensor(name, *shape, dtype=dtypes.float32):
    return Input(name, shape, dtype)


def weight(name, *shape, dtype=dtypes.float32):
    node = constant(np.ones(shape), dtype)
    node.name = name
    return node


def convolve(x, w, groups=1):
    return op.convolve(x, w, strides=(1, 1), dilations=(1, 1), groups=groups)


def pad(x, margin=1):
    return op.pad(x, 0, before=(0, 0, margin, margin), after=(0, 0, margin, margin))


def graph_of(*outputs):
    inputs = tuple(node for node in topological(outputs) if isinstance(node, Input))
    return Graph(inputs, {f"y{at}": node for at, node in enumerate(outputs)})


def show(item):
    """Without attributes, except that a cast goes by its type."""
    if isinstance(item, Graph):
        return "; ".join(map(show, item.outputs.values()))
    if isinstance(item, Operation):
        name = item.dtype.name if item.is_a(ops.cast) else item.operator.__name__
        return f"{name}({', '.join(map(show, item.inputs))})"
    if isinstance(item, Constant) and not hasattr(item, "name"):
        return "constant" if item.scalar is None else f"{item.scalar:g}"
    return item.name
