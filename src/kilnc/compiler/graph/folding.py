"""Building nodes, with constant folding of the small ones.

Folding evaluates the operator's own tensor expression, with dynamic dimensions left as symbols. So
`Shape -> Gather -> Concat -> Reshape` becomes a reshape to `(batch, length, 12, 32)`, and no
operator is written twice. Large constants stay lazy, until `bufferize/constants.py` computes them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Shape
from kilnc.base.dtypes import DType
from kilnc.compiler import ops
from kilnc.compiler.graph.nodes import SMALL, Node, Operation, constant
from kilnc.compiler.graph.operator_analysis import OperatorKind

_MAX_FOLDED_FLOATS = 8  # More than these are weights, which kernels compute faster.


class _NotFoldable(Exception):
    """An element cannot be folded."""


def apply(operator: ops.Operator, *inputs: Node, **attributes: Any) -> Node:
    node = Operation(operator, inputs, tuple(sorted(attributes.items())))
    if _changes_nothing(node):
        return inputs[0]
    is_known = all(source.elements is not None for source in inputs)
    if not (node.is_small and is_known) or node.kind is OperatorKind.OPAQUE:
        return node
    if node.instance.requirements or (
        node.dtype.is_float and _count(node.shape) > _MAX_FOLDED_FLOATS
    ):
        return node
    try:
        return known(_evaluate(node), node.shape, node.dtype)
    except _NotFoldable:
        return node


def known(elements: Sequence[te.Expr], shape: Shape, dtype: DType) -> Node:
    """The node with these elements: a constant, unless they depend on dynamic dimensions."""
    values = [element.value for element in elements if isinstance(element, te.Const)]
    if len(values) == len(elements):
        return constant(
            np.array(values, dtype.carrier.numpy).view(dtype.numpy).reshape(_static(shape))
        )
    attributes = (("dtype", dtype), ("elements", tuple(elements)), ("shape", shape))
    return Operation(ops.literal, (), attributes)


def _static(shape: Shape) -> list[int]:
    if any(not isinstance(extent, int) for extent in shape):
        raise _NotFoldable
    return [dims.typical(extent) for extent in shape]


def _count(shape: Shape) -> int:
    return dims.typical(dims.product(shape))


def _changes_nothing(node: Operation) -> bool:
    if not node.is_simple_view or node.shape != node.inputs[0].shape:
        return False
    output, (source,) = node.instance.output, node.instance.inputs
    return output.body is source[[axis.index for axis in output.axes]]


@dataclass
class _Evaluator:
    given: Mapping[te.Tensor, Node]
    known: dict[tuple[te.Source, Shape], te.Expr] = field(default_factory=dict)

    def element(self, tensor: te.Source, at: Shape) -> te.Expr:
        if (tensor, at) not in self.known:
            assert isinstance(tensor, te.Tensor)
            self.known[tensor, at] = self._compute(tensor, at)
        return self.known[tensor, at]

    def _compute(self, tensor: te.Tensor, at: Shape) -> te.Expr:
        if not dims.inside(at, tensor.shape).always:
            raise _NotFoldable
        if tensor in self.given:
            contents, position = self.given[tensor].elements, dims.flatten(at, tensor.shape)
            if contents is None or not isinstance(position, int):
                raise _NotFoldable
            return contents[position]
        body = tensor.at(at)
        if not isinstance(body, te.Reduce):
            return te.replace_loads(body, self.element)
        extents = tuple(axis.extent for axis in body.axes)
        if _count(extents) > SMALL:
            raise _NotFoldable
        places: list[dict[dims.Atom, dims.Dim]] = [
            dict(zip(body.axes, place, strict=True)) for place in _all_indices(extents)
        ]
        terms = (te.replace_loads(te.substitute(body.body, at), self.element) for at in places)
        start: te.Expr = body.combiner.identity
        return reduce(body.combiner, terms, start)


def _evaluate(node: Operation) -> list[te.Expr]:
    element = _Evaluator(dict(zip(node.instance.inputs, node.inputs, strict=True))).element
    output = node.instance.output
    if not isinstance(put := output.body, te.Put):
        return [element(output, at) for at in _all_indices(node.shape)]
    contents = list(node.inputs[0].elements or ())
    offset = te.index_value(dims.flatten(put.place.indices, node.shape))
    for at in _all_indices(tuple(axis.extent for axis in output.axes)):
        point: dict[dims.Atom, dims.Dim] = dict(zip(output.axes, at, strict=True))
        place, value = (
            te.replace_loads(te.substitute(x, point), element) for x in (offset, put.value)
        )
        if not isinstance(place, te.Const) or any(x is put.place for x in put.value.loads):
            raise _NotFoldable
        contents[int(place.value)] = value
    return contents


def _all_indices(shape: Shape) -> list[Shape]:
    return list(itertools.product(*map(range, _static(shape))))
