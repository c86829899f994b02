"""The graph IR. A node has one result, and is immutable: a pass builds new nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Requirement, Shape, Symbol
from kilnc.base.dtypes import Array, DType
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.operator_analysis import Attributes, Instance, OperatorKind, instantiate

SMALL = 64  # Elements. Constant folding follows the contents of tensors up to this size.


serial_numbers = itertools.count()  # They tell the operations made before a region from its own.


class Node:
    shape: Shape
    dtype: DType
    inputs: tuple[Node, ...] = ()
    is_constant = False  # Computable at compile time, though perhaps not yet computed.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_small(self) -> bool:
        size = dims.product(self.shape)
        return all(isinstance(extent, int) for extent in self.shape) and dims.typical(size) <= SMALL

    @cached_property
    def elements(self) -> tuple[te.Expr, ...] | None:
        """The contents in row-major order, as expressions in sizes, if they are few and known."""
        return None

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has one element."""
        match self.elements if self.is_small and dims.product(self.shape) == 1 else None:
            case (te.Const(value),):
                return value
        return None

    def is_a(self, *operators: ops.Operator) -> bool:
        return isinstance(self, Operation) and self.operator in operators


@dataclass(eq=False)
class Input(Node):
    name: str
    shape: Shape
    dtype: DType


@dataclass(eq=False)
class Constant(Node):
    read: Callable[[], Array]  # Passes look at types only, so weights stay on disk until packed.
    shape: Shape
    dtype: DType
    is_constant = True

    @cached_property
    def elements(self) -> tuple[te.Expr, ...] | None:
        if not self.is_small:
            return None
        array = self.read().view(np.uint8) if self.dtype.is_code else self.read()
        return tuple(te.const(value, self.dtype) for value in array.ravel().tolist())


class Operation(Node):
    def __init__(self, operator: ops.Operator, inputs: tuple[Node, ...], attributes: Attributes):
        self.operator, self.inputs, self.attributes = operator, inputs, attributes
        self.instance: Instance = instantiate(
            operator, tuple((node.shape, node.dtype) for node in inputs), attributes
        )
        self.shape, self.dtype = self.instance.output.shape, self.instance.output.dtype
        is_static = all(node.is_constant for node in inputs) and not self.instance.symbols
        self.is_constant = is_static and self.kind not in (OperatorKind.UPDATE, OperatorKind.OPAQUE)
        self.serial_number = next(serial_numbers)
        self.origins: tuple[str, ...] = ()  # The names of the ONNX nodes that this came from.

    def __getitem__(self, attribute: str) -> Any:
        return dict(self.attributes)[attribute]

    @property
    def kind(self) -> OperatorKind:
        return OperatorKind.ELEMENTWISE if self.operator is ops.copy else self.instance.kind

    @property
    def is_simple_view(self) -> bool:
        """Whether it is a view of one tensor, so that elementwise work can pass through it."""
        return self.kind is OperatorKind.VIEW and len(self.inputs) == 1

    @cached_property
    def elements(self) -> tuple[te.Expr, ...] | None:
        return self["elements"] if self.operator is ops.literal else None

    def with_inputs(self, inputs: Iterable[Node]) -> Operation:
        inputs = tuple(inputs)
        if inputs == self.inputs:
            return self
        duplicate = Operation(self.operator, inputs, self.attributes)
        duplicate.origins = self.origins
        return duplicate


def constant(value: Any, dtype: DType | None = None) -> Constant:
    array = np.asarray(value, dtype.numpy if dtype else None)
    return Constant(lambda: array, array.shape, dtypes.as_dtype(array.dtype))


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    outputs: Mapping[str, Node]
    # Data-dependent dimensions, as after NonZero. Each is the value of a scalar int64 node,
    # or is set by the control flow node that is given.
    defined_sizes: Mapping[Symbol, Node] = field(default_factory=dict)
    requirements: tuple[tuple[str, Requirement], ...] = ()  # Shape constraints, by origin.
    # Outputs whose rank varies between calls. They have leading axes of 1 up to the highest.
    output_ranks: Mapping[str, Dim] = field(default_factory=dict)
    updates: tuple[Node, ...] = ()  # Of caches, which outlive the call.

    @cached_property
    def nodes(self) -> list[Node]:
        """The live nodes, each after its inputs and the nodes that define its dimensions."""

        def needs(node: Node) -> list[Node]:
            symbols = node.instance.symbols if isinstance(node, Operation) else ()
            return [*filter(None, map(self.defined_sizes.get, symbols)), *node.inputs]

        roots = [*self.defined_sizes.values(), *self.outputs.values(), *self.updates]
        return list(topological(roots, needs))

    @cached_property
    def consumers(self) -> dict[Node, list[Operation]]:
        found: dict[Node, list[Operation]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                assert isinstance(node, Operation)
                found[source].append(node)
        return found

    @cached_property
    def results(self) -> set[Node]:
        """The outputs, the data-dependent dimensions and the caches."""
        return {*self.outputs.values(), *self.defined_sizes.values(), *self.updates}

    def has_one_consumer(self, node: Node) -> bool:
        """Whether `node` has one consumer, and is no result."""
        return len(self.consumers[node]) == 1 and node not in self.results

    def mapped(self, replacement: Callable[[Node], Node]) -> Graph:
        outputs = {name: replacement(node) for name, node in self.outputs.items()}
        sizes = {size: replacement(node) for size, node in self.defined_sizes.items()}
        updates = tuple(map(replacement, self.updates))
        return replace(self, outputs=outputs, defined_sizes=sizes, updates=updates)

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            text = f"input {node.name!r}" if isinstance(node, Input) else "constant"
            if isinstance(node, Operation):
                attributes = (f"{key}={value}" for key, value in node.attributes)
                arguments = ", ".join([*(names[source] for source in node.inputs), *attributes])
                text = f"{node.operator.__name__}({arguments})"
            elif node.scalar is not None:
                text = str(node.scalar)
            lines.append(f"{name}: {node.dtype}[{', '.join(map(str, node.shape))}] = {text}")
        lines += [f"size {size} = {names[node]}" for size, node in self.defined_sizes.items()]
        lines += [f"output {name!r} = {names[node]}" for name, node in self.outputs.items()]
        return "\n".join(lines)


class ValueNumbers:
    """Global value numbering: nodes that compute the same thing get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, node: Node) -> int:
        numbers = self._numbers
        for part in topological([node], lambda part: () if part in numbers else part.inputs):
            key: Hashable = (part.shape, part.elements) if part.elements else part
            if isinstance(part, Operation):
                key = part.operator, part.attributes, tuple(numbers[x] for x in part.inputs)
            numbers.setdefault(part, numbers.setdefault(key, len(numbers)))
        return numbers[node]
