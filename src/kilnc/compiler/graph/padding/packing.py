"""Packing: operators that work token by token run on one list of the batch's real tokens.

    gelu(x[batch, length, 384] @ w)  ->  unpack(gelu(pack(x)[1, tokens, 384] @ w))

Any other operator, such as attention, gets the padded shape back. There a skipped token repeats a
computed one of its own sequence, so it holds nothing that the model could turn into NaN.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Shape, Symbol
from kilnc.base.errors import InputError, unknown
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Input, Node, Operation, constant
from kilnc.compiler.graph.padding.tokens import TokenFlow
from kilnc.compiler.graph.rewrites.scans import true_positions

# No attribute of these depends on the size of an axis that they keep.
_ROW_WISE = (
    ops.softmax,
    ops.log_softmax,
    ops.normalize,
    ops.mean,
    ops.reduce,
    ops.slice_axis,
    ops.concat,
)


def pack_tokens(graph: Graph, name: str) -> Graph:
    """`name` is the input that is 0 for padded tokens. Their outputs become 0."""
    inputs = {node.name: node for node in graph.inputs}
    if not isinstance(name, str) or name not in inputs:
        raise InputError(f"Cannot apply `padding`. {unknown('input', str(name), inputs)}")
    if (mask := inputs[name]).rank != 2:
        raise InputError(
            f"`padding` needs a [batch, length] input, and {name!r} is {list(mask.shape)}."
        )
    packer = _Packer(TokenFlow.of(graph, mask), mask)
    for node in graph.nodes:
        packer.add(node)
    outputs = {key: packer.zeroed(node) for key, node in graph.outputs.items()}
    sizes = {size: packer.whole(node) for size, node in graph.defined_sizes.items()}
    return replace(graph, outputs=outputs, defined_sizes=packer.defined_sizes | sizes)


def _reshaped(node: Node, *shape: Dim) -> Node:
    return apply(ops.reshape, node, shape=shape)


class _Packer:
    def __init__(self, flow: TokenFlow, mask: Input) -> None:
        self.flow, self.shape, self.defined_sizes = flow, mask.shape, dict[Symbol, Node]()
        self.wholes, self.lists = dict[Node, Node](), dict[Node, Node]()
        self.real = apply(ops.cast, mask, dtype=dtypes.bool_)
        flags = _reshaped(self._computed(), dims.product(self.shape))
        positions = true_positions(flags, self._define_size)
        self.positions = _reshaped(positions, positions.shape[1])
        ones = apply(ops.cast, flags, dtype=dtypes.int64)
        totals = _reshaped(apply(ops.cumulative_sum, ones, axis=0), *self.shape)
        # Left padding takes its sequence's first computed token, and not the last one's last.
        before = apply(ops.subtract, totals, _reshaped(ones, *self.shape))
        first = apply(ops.reduce, before, axes=(1,), reducer=te.min)
        self.places = apply(ops.maximum, apply(ops.subtract, totals, constant(1)), first)

    def _computed(self) -> Node:
        """The real tokens, at least one for each sequence, and all of one whose padding is read."""
        missing = partial(apply, ops.not_)
        is_empty = missing(apply(ops.reduce, self.real, axes=(1,), reducer=te.max))
        if not self.flow.reads_empty_rows:
            is_first = apply(ops.equal, apply(ops.arange, length=self.shape[1]), constant(0))
            is_empty = apply(ops.and_, is_empty, is_first)
        column = partial(apply, ops.slice_axis, self.real, axis=1, length=1)
        is_read = (missing(column(start=start)) for start in self.flow.read_positions)
        return reduce(partial(apply, ops.or_), [self.real, is_empty, *is_read])

    def _define_size(self, count: Node) -> Dim:
        size = Symbol("?tokens", dims.typical(dims.product(self.shape)))
        self.defined_sizes[size] = _reshaped(count)
        return size.dim

    def token_axes(self, node: Node) -> int:
        """2 if `node` is `[batch, length, ...]`, 1 if those are one axis, and otherwise 0."""
        axes, tokens = self.flow.axes.get(node, ()), self.flow.tokens.get(node)
        if node.shape[:2] == self.shape and tokens == {axes[:2]}:
            return 2
        is_flat = tokens and node.shape[:1] == (dims.product(self.shape),)
        return int(bool(is_flat) and tokens == {tuple(dims.unflatten(axes[0], self.shape))})

    def listed_shape(self, shape: Shape, leading: int) -> Shape:
        return (*[1] * (leading - 1), self.positions.shape[0], *shape[leading:])

    def add(self, node: Node) -> None:
        """Packing starts at a product with weights, and goes on as far as it can."""
        if not isinstance(node, Operation):
            self.wholes[node] = node
            return
        leading = 0 if node in self.flow.masking else self.token_axes(node)
        is_layer = node.is_a(ops.matmul) and node.inputs[1].is_constant and node.inputs[1].rank == 2
        goes_on = any(x in self.lists for x in node.inputs)
        is_alike = all(
            self.token_axes(x) == leading and x.rank == node.rank
            for x in node.inputs
            if x in self.flow.tokens
        )
        if leading and goes_on and node.is_a(ops.reshape):
            self.lists[node] = _reshaped(
                self.lists[node.inputs[0]], *self.listed_shape(node.shape, leading)
            )
        elif leading and is_alike and is_layer:
            self.lists[node] = node.with_inputs(
                [self.listed(node.inputs[0], node), self.whole(node.inputs[1])]
            )
        elif leading and is_alike and goes_on and self.is_row_wise(node, leading):
            self.lists[node] = node.with_inputs(self.listed(x, node) for x in node.inputs)
        else:
            self.wholes[node] = node.with_inputs(map(self.whole, node.inputs))

    def is_row_wise(self, node: Operation, leading: int) -> bool:
        attributes = dict(node.attributes)
        along = attributes.get("axes", [attributes.get("axis", leading)])
        return node.is_a(*ops.ELEMENTWISE, *_ROW_WISE) and min(along, default=leading) >= leading

    def listed(self, node: Node, reader: Operation) -> Node:
        """`node`, as an operand of the packed form of `reader`."""
        if node in self.lists:
            return self.lists[node]
        leading, shape = self.token_axes(reader), (1,) * (reader.rank - node.rank) + node.shape
        if (
            all(extent == 1 for extent in shape[:leading])
            and node not in self.flow.tokens
            and not reader.is_a(ops.concat)
        ):
            return self.whole(node)
        full = apply(
            ops.expand, self.whole(node), shape=(*reader.shape[:leading], *shape[leading:])
        )
        rows = _reshaped(full, dims.product(self.shape), *shape[leading:])
        return _reshaped(
            apply(ops.gather, rows, self.positions, axis=0), *self.listed_shape(shape, leading)
        )

    def whole(self, node: Node) -> Node:
        if node not in self.wholes:
            rows = _reshaped(
                self.lists[node], *self.positions.shape, *node.shape[self.token_axes(node) :]
            )
            self.wholes[node] = _reshaped(apply(ops.gather, rows, self.places, axis=0), *node.shape)
        return self.wholes[node]

    def zeroed(self, output: Node) -> Node:
        result = self.whole(output)
        for token in sorted(self.flow.tokens.get(output, ()), key=str):
            result = apply(
                ops.where, self.mask_along(output, token), result, constant(0, output.dtype)
            )
        return result

    def mask_along(self, output: Node, token: tuple[Dim, Dim]) -> Node:
        """Whether each element's token is real, in a shape that broadcasts to `output`."""
        axes = self.flow.axes[output]
        used = [
            at
            for at, axis in enumerate(axes)
            if any(dims.as_atom(axis) in dims.atoms(x) for x in token)
        ]
        extents = [output.shape[at] for at in used]
        flat = dims.flatten([axes[at] for at in used], extents)
        shape = (output.shape[at] if at in used else 1 for at in range(output.rank))
        if dims.product(extents) == dims.product(self.shape):
            if dims.recombine(dims.flatten(token, self.shape)) == flat:
                return _reshaped(self.real, *shape)
            if dims.recombine(dims.flatten(token[::-1], self.shape[::-1])) == flat:
                return _reshaped(apply(ops.transpose, self.real, order=(1, 0)), *shape)
        raise self.flow.refusal(output)
