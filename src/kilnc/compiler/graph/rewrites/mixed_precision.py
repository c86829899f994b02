"""Mixed precision: contractions take bfloat16 operands. Sums and all else stay in float32.

    x @ w  ->  matmul(bfloat16(x), bfloat16(w), widen=True)

A tensor is rounded by its producer, which then stores half as many bytes. If its other consumers
are all residual additions, they take the rounded copy too, and no float32 copy is stored.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kilnc.base import dims
from kilnc.base.dtypes import bfloat16, float32
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.rewrites.narrow_weights import is_cached


def round_products(graph: Graph) -> Graph:
    rounder = _Rounder(graph)
    for node in graph.nodes:
        rounder.new[node] = rounder.rebuilt(node) if isinstance(node, Operation) else node
    return graph.mapped(rounder.new.__getitem__)


def gains_from_rounding(node: Node) -> bool:
    """Short sums gain little, and are where exporters multiply positions by rotary frequencies."""
    is_product = node.is_a(ops.matmul, ops.convolve, ops.attend)
    if not is_product or node.dtype is not float32 or node.is_constant:
        return False
    left, right, *_ = node.inputs
    if is_cached(right):  # Rounding would copy all of it for each token.
        return False
    if node.is_a(ops.attend):
        return dims.typical(left.shape[-1]) >= costs.MIN_BFLOAT16_DEPTH
    if node.is_a(ops.matmul):
        # Winograd's transform back would magnify the rounding many times.
        is_winograd = right.is_a(ops.winograd_weights)
        is_exempt = is_winograd or any(map(_is_fourier_basis, node.inputs))
        return dims.typical(left.shape[-1]) >= costs.MIN_BFLOAT16_DEPTH and not is_exempt
    return dims.typical(right.shape[1]) >= costs.MIN_BFLOAT16_DEPTH


def _is_fourier_basis(node: Node) -> bool:
    """Rounding a transform's operands would bury the quiet bins of a spectrum under noise."""
    while isinstance(node, Operation) and node.is_simple_view:
        (node,) = node.inputs
    return node.is_a(ops.fourier_basis)


def _commutes_with_rounding(node: Node) -> bool:
    """Whether `node` commutes with rounding."""
    if not isinstance(node, Operation) or node.is_constant:
        return False
    if node.is_a(ops.pad):
        return node.inputs[1].scalar == 0
    return node.is_simple_view


@dataclass
class _Rounder:
    graph: Graph
    new: dict[Node, Node] = field(default_factory=dict)
    copies: dict[Node, Node] = field(default_factory=dict)

    def rebuilt(self, node: Operation) -> Node:
        if gains_from_rounding(node) and node.is_a(ops.attend):  # It rounds its own weights.
            scores, _, *visible = (self.new[source] for source in node.inputs)
            return node.with_inputs([scores, self.rounded(node.inputs[1]), *visible])
        if gains_from_rounding(node):
            attributes = (*node.attributes, ("widen", True))
            product = Operation(node.operator, tuple(map(self.rounded, node.inputs)), attributes)
            product.origins = node.origins
            return product
        return node.with_inputs(
            apply(ops.cast, self.rounded(source), dtype=float32)
            if node.is_a(ops.add) and self.is_kept_rounded(source)
            else self.new[source]
            for source in node.inputs
        )

    def rounded(self, node: Node) -> Node:
        if node not in self.copies:
            if _commutes_with_rounding(node):
                assert isinstance(node, Operation)
                zero = [constant(0, bfloat16) for _ in node.inputs[1:]]
                self.copies[node] = node.with_inputs([self.rounded(node.inputs[0]), *zero])
            else:
                self.copies[node] = apply(ops.cast, self.new[node], dtype=bfloat16)
        return self.copies[node]

    def is_kept_rounded(self, node: Node) -> bool:
        if not isinstance(node, Operation) or node.is_constant or node in self.graph.results:
            return False
        others = [reader for reader in self.graph.consumers[node] if not self.rounds(reader, node)]
        residuals = all(reader.is_a(ops.add) and reader.shape == node.shape for reader in others)
        return residuals and len(others) < len(self.graph.consumers[node])

    def rounds(self, reader: Operation, operand: Node) -> bool:
        """Whether `reader` needs only the rounded copy of `operand`."""
        while _commutes_with_rounding(reader) and self.graph.has_one_consumer(reader):
            operand, (reader,) = reader, self.graph.consumers[reader]
        is_scores = reader.is_a(ops.attend) and reader.inputs[0] is operand
        return gains_from_rounding(reader) and not is_scores
