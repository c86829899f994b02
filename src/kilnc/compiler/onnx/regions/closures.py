"""Closure conversion: from bodies that read the nodes around them to self-contained subgraphs."""

from __future__ import annotations

from collections.abc import Sequence

from kilnc.base.dims import Shape
from kilnc.base.dtypes import DType
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph import Graph, Input, Node, Operation, apply
from kilnc.compiler.graph.operator_analysis import OperatorKind
from kilnc.compiler.graph.regions import Control, Region
from kilnc.compiler.onnx.context import Context, Frame


def close(
    bodies: Sequence[tuple[Frame, Sequence[Node]]], states: Sequence[Input], context: Context
) -> tuple[tuple[Graph, ...], list[Node]]:
    """A graph for each frame and its outputs. Each takes `states`, and then the captured nodes."""
    parameters: dict[Node, Input] = {state: state for state in states}
    rebuilt = [_rebuild(frame, outputs, parameters, context) for frame, outputs in bodies]
    graphs = tuple(
        Graph(
            tuple(parameters.values()),
            {str(number): new[node] for number, node in enumerate(outputs)},
            {size: new[node] for size, node in frame.defined_sizes.items()},
            tuple(frame.requirements),
        )
        for (frame, outputs), new in zip(bodies, rebuilt, strict=True)
    )
    return graphs, list(parameters)[len(states) :]


def _rebuild(
    frame: Frame, outputs: Sequence[Node], parameters: dict[Node, Input], context: Context
) -> dict[Node, Node]:
    def is_copied(node: Node) -> bool:
        """A view of an outer node costs nothing inside, and would have to be stored outside."""
        is_view = isinstance(node, Operation) and node.kind is OperatorKind.VIEW
        return not node.is_constant and (frame.owns(node) or is_view)

    roots = [*frame.defined_sizes.values(), *outputs]
    nodes = list(topological(roots, lambda node: node.inputs if is_copied(node) else ()))
    context.register_nodes(node for node in nodes if not frame.owns(node))
    new: dict[Node, Node] = {}
    for node in nodes:
        if isinstance(node, Operation) and is_copied(node):
            new[node] = node.with_inputs(new[source] for source in node.inputs)
        elif node.is_constant:
            new[node] = node
        else:
            new[node] = parameters.setdefault(node, Input("", node.shape, node.dtype))
    return new


def run_region(
    region: Region, operands: Sequence[Node], types: Sequence[tuple[Shape, DType]], context: Context
) -> list[Node]:
    """The results of `region`, which have these `types`."""
    control = Control(region, operands)
    context.frame.defined_sizes |= {phi.size: control for phi in region.phis}
    return [
        apply(ops.result, control, index=index, shape=shape, dtype=dtype)
        for index, (shape, dtype) in enumerate(types)
    ]
