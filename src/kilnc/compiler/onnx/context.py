"""`Context`: a translation's access to compile-time values, shape constraints and subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Condition, Dim, Requirement, Shape, Symbol
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph import Input, Node, Operation, apply
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.graph.nodes import ValueNumbers, serial_numbers
from kilnc.compiler.onnx.builders import cast, reshaped, size_node, split_elements
from kilnc.compiler.onnx.flags import Undecided, as_flag
from kilnc.compiler.onnx.limits import check_tensor
from kilnc.compiler.onnx.source import SourceModel
from kilnc.compiler.onnx.values import AnyRank, Value

_MAX_SIZE = 2**31 - 1


class NeedsValues(Exception):
    """Shapes or axes depend on the contents of the named inputs: specialize the model on them."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


@dataclass
class Frame:
    """What is known so far of one graph: the model's, a branch's or a loop body's."""

    outcomes: dict[Dim, bool] = field(default_factory=dict)  # Of flags, wherever this graph runs.
    flags: dict[int, Dim] = field(default_factory=dict)  # Conditions read so far, by value number.
    first_serial_number: int = -1  # Operations with lower numbers belong to the graphs around it.
    defined_sizes: dict[Symbol, Node] = field(default_factory=dict)
    carried_sizes: list[Symbol] = field(default_factory=list)  # By the loop whose body this is.
    requirements: list[tuple[str, Requirement]] = field(default_factory=list)

    def defines(self, size: Dim) -> bool:
        """Whether `size` has a meaning only inside this graph."""
        return any(x in self.defined_sizes or x in self.carried_sizes for x in dims.symbols([size]))

    def owns(self, node: Node) -> bool:
        return isinstance(node, Operation) and node.serial_number > self.first_serial_number


@dataclass
class Context:
    source: SourceModel
    evaluator: ConstantEvaluator
    translate_subgraph: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]
    may_specialize: bool = True
    node_name: str = ""  # Of the top-level node that is being translated.
    inner_name: str = ""  # Of the node that is being translated in one of its subgraphs, if any.
    unique_ids: Iterator[int] = field(default_factory=itertools.count)
    frame: Frame = field(default_factory=Frame)
    iterations: Shape = ()  # The counter of each loop around the current node.
    # For a dimension that differs between branches: their flag, and its value in each.
    joins: dict[Symbol, tuple[Dim, Dim, Dim]] = field(default_factory=dict)
    _values: ValueNumbers = field(default_factory=ValueNumbers)
    _size_numbers: Iterator[int] = field(default_factory=itertools.count)

    def require(self, condition: Condition, message: str, *values: Dim) -> None:
        """A shape constraint, checked now or else at run time. `values` fill in each `{}`."""
        if condition.never:
            raise ModelError(message.format(*values))
        if not condition.always:
            constraint = Requirement(condition, message, values)
            self.frame.requirements.append((self.inner_name or self.node_name, constraint))

    def require_nonnegative(self, size: Dim) -> None:
        self.require(dims.at_least(size, 0), "A dimension cannot be negative, but is {}.", size)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Rolls back the dimensions and constraints that the block added, if it raises."""
        frame, flags = self.frame, dict(self.frame.flags)
        outcomes = dict(frame.outcomes)
        sizes, requirements = len(frame.defined_sizes), len(frame.requirements)
        try:
            yield
        except Undecided:
            raise  # The block will run again, and must then find the same flag.
        except Exception:
            del frame.requirements[requirements:]
            frame.flags, frame.outcomes = flags, outcomes
            while len(frame.defined_sizes) > sizes:
                frame.defined_sizes.popitem()
            raise

    @contextmanager
    def subgraph(self) -> Iterator[Frame]:
        """The block builds a graph of its own, inside the current one."""
        outer = self.frame
        self.frame = inner = Frame(dict(outer.outcomes), dict(outer.flags), next(serial_numbers))
        try:
            yield inner
        except Undecided as undecided:
            if inner.defines(undecided.flag):
                raise UnsupportedError(str(undecided)) from None
            raise
        finally:
            self.frame = outer

    def register_nodes(self, results: Iterable[Value | AnyRank | None]) -> None:
        """Attributes new graph nodes to the current ONNX node, and collects their constraints."""

        def is_new(node: Node) -> bool:
            return isinstance(node, Operation) and not node.origins and self.frame.owns(node)

        roots = (node for value in results if value for node in getattr(value, "nodes", [value]))
        for node in list(topological(roots, lambda node: node.inputs if is_new(node) else ())):
            if isinstance(node, Operation) and is_new(node):
                check_tensor("A result", node.shape, node.dtype)
                for constraint in node.instance.requirements:
                    self.require(constraint.condition, constraint.message, *constraint.values)
                node.origins = tuple(filter(None, (self.inner_name, self.node_name)))

    def known_sizes(self, node: Node) -> list[Dim] | None:
        """The contents of an integer tensor, unless they depend on data."""
        if not node.dtype.is_integer:
            raise ModelError(f"Shapes, axes and counts must be integers, not {node.dtype}.")
        if node.elements is None:
            return self.evaluator.value(node).ravel().tolist() if node.is_constant else None
        sizes = [size for size in map(te.as_dim, node.elements) if size is not None]
        return sizes if len(sizes) == len(node.elements) else None

    def sizes(self, node: Node, signed: bool = False) -> list[Dim]:
        """The contents of an integer tensor. Data-dependent elements become dynamic dimensions."""
        if (known := self.known_sizes(node)) is not None:
            return known
        in_control_flow = self.frame.first_serial_number >= 0
        if not (in_control_flow or any(x.is_a(ops.control) for x in topological([node]))):
            self.request_specialization(node)
        if not node.is_small:
            raise UnsupportedError(
                f"An input of shape {node.shape} decides the rank, which must be small and static."
            )
        # Element by element, so that a -1 beside a computed size is still a constant -1.
        define = self._define_signed_size if signed else self.define_size
        return [(self.known_sizes(x) or [define(x)])[0] for x in split_elements(node)]

    def shape(self, node: Node) -> Shape:
        """As `sizes`, with the constraint that none is negative."""
        for size in (sizes := self.sizes(node)):
            self.require_nonnegative(size)
        return tuple(dims.maximum(size, 0) for size in sizes)

    def integers(self, node: Node, noun: str) -> list[int]:
        """The contents of an integer tensor that must be constant. A refusal calls it `noun`."""
        known = self.known_sizes(node)
        if known is None or any(not isinstance(value, int) for value in known):
            self.request_specialization(node)
            raise _not_constant(node, noun)
        return [value for value in known if isinstance(value, int)]

    def known_numbers(self, node: Node) -> list[Any] | None:
        """The contents of a tensor of any type, if it is constant."""
        if node.elements is None and node.is_constant:
            return list(self.evaluator.value(node).ravel().tolist())
        if node.elements is not None and all(isinstance(x, te.Const) for x in node.elements):
            return [x.value for x in node.elements if isinstance(x, te.Const)]
        self.request_specialization(node)
        return None

    def numbers(self, node: Node, noun: str) -> list[Any]:
        """As `integers`, for a tensor of any type."""
        if (known := self.known_numbers(node)) is None:
            raise _not_constant(node, noun)
        return known

    def define_size(self, value: Node) -> Dim:
        """The one element of `value` as a size: a new dynamic dimension, if it depends on data."""
        value = cast(reshaped(value, ()), dtypes.int64)
        if (known := self.known_sizes(value)) is not None:
            self.require_nonnegative(known[0])
            return known[0]
        self.frame.defined_sizes[size := self.new_size()] = value
        return size.dim

    def new_size(self, typical: int = 128) -> Symbol:
        return Symbol(f"?{next(self._size_numbers)}", typical)

    def count(self, node: Node) -> Dim:
        """The one element of an integer tensor as a size, or 0 if it is negative."""
        if (known := self.known_sizes(node := reshaped(node, ()))) is not None:
            return dims.maximum(known[0], 0)
        return self.define_size(_clamped(cast(node, dtypes.int64)))

    def flag(self, condition: Node) -> Dim:
        """The one element of a boolean tensor, as a size."""
        # A subgraph that is translated again makes new nodes, and must find the same flags.
        if (number := self._values.of(condition)) not in self.frame.flags:
            scalar = reshaped(condition, ())
            self.register_nodes([scalar])
            flag = as_flag(scalar.elements[0]) if scalar.elements else None
            self.frame.flags[number] = self.define_size(scalar) if flag is None else flag
        return self.frame.flags[number]

    def outcome(self, flag: Dim) -> bool | None:
        """Whether `flag` is 1 wherever the current graph runs. None if that is not known."""
        if isinstance(flag, int):
            return bool(flag)
        if (opposite := self.frame.outcomes.get(1 - flag)) is not None:
            return not opposite
        return self.frame.outcomes.get(flag)

    def decide(self, condition: Condition) -> bool:
        """For a translation whose result's rank depends on `condition`."""
        if (holds := self.outcome(condition.flag)) is None:
            raise Undecided(condition.flag)
        return holds

    def _define_signed_size(self, value: Node) -> Dim:
        """Dynamic dimensions are never negative, so this is the difference of two."""
        value = apply(ops.maximum, cast(value, dtypes.int64), size_node(-_MAX_SIZE))
        positive, negative = map(_clamped, (value, apply(ops.negate, value)))
        return self.define_size(positive) - self.define_size(negative)

    def request_specialization(self, node: Node) -> None:
        """Inputs of a few numbers are worth a compile for each value; real data is not."""
        inputs = [x for x in topological([node]) if isinstance(x, Input)]
        are_few = all(x.name and x.is_small and x.rank <= 1 for x in inputs)  # States have no name.
        if self.may_specialize and inputs and are_few:
            raise NeedsValues([x.name for x in inputs])


def _clamped(value: Node) -> Node:
    """Exporters write "to the end" and "for ever" as the largest integer."""
    return apply(ops.minimum, apply(ops.maximum, value, size_node(0)), size_node(_MAX_SIZE))


def _not_constant(node: Node, noun: str) -> UnsupportedError:
    problem, sources = f"The {noun} must be constant, not computed from", list(topological([node]))
    if names := [repr(x.name) for x in sources if isinstance(x, Input) and x.name]:
        return UnsupportedError(f"{problem} the data in {names[0]}.")
    symbols = [str(s) for x in sources if isinstance(x, Operation) for s in x.instance.symbols]
    return UnsupportedError(
        f"{problem} a dynamic dimension ({', '.join(dict.fromkeys(symbols))}). "
        "If it is an input's dimension, give its value in `shapes`."
    )
