"""Which tokens each element of each tensor depends on, and a refusal where padding could spread.

A tensor's *tokens* are pairs of indices in terms of its axes. An element is right as long as all
its tokens are computed. They start at the first floats of shape `[batch, length, ...]`, and follow
each operator's loads. A reduction along a token is allowed only where the mask silences its terms.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape, Variable
from kilnc.base.errors import UnsupportedError
from kilnc.compiler import ops
from kilnc.compiler.graph.nodes import Graph, Input, Node, Operation
from kilnc.compiler.graph.operator_analysis import OperatorKind
from kilnc.compiler.graph.padding.masking import Assumption, Token, is_hidden, is_zero, moved


@dataclass
class TokenFlow:
    mask: Input
    axes: dict[Node, Shape] = field(default_factory=dict)
    tokens: dict[Node, set[Token]] = field(default_factory=dict)
    # Positions that are read whatever the mask says, as a classifier reads the first.
    read_positions: dict[Dim, None] = field(default_factory=dict)
    reads_empty_rows: bool = False  # A softmax or a maximum over no real token takes padded ones.
    masking: set[Node] = field(default_factory=set)  # Their values at padded tokens are relied on.
    _silent: dict[Node, list[tuple[Shape, Token]]] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, mask: Input) -> TokenFlow:
        flow, from_data = TokenFlow(mask), set[Node](graph.inputs) - {mask}
        for node in graph.nodes:
            if not from_data.isdisjoint(node.inputs):
                from_data.add(node)
            if isinstance(node, Operation) and any(x in flow.tokens for x in node.inputs):
                flow._follow(node)
            elif node in from_data and node.dtype.is_float and node.shape[:2] == mask.shape:
                axes = flow.axes[node] = tuple(Variable("i", n).index for n in node.shape)
                flow.tokens[node] = {(axes[0], axes[1])}
        if not flow.tokens:
            shape = ", ".join(map(str, mask.shape))
            raise UnsupportedError(
                f"Cannot skip padding: no activation has a shape that begins with ({shape}), as "
                f"{mask.name!r} has. Name the attention mask, or leave out `padding`."
            )
        return flow

    def refusal(self, node: Node) -> UnsupportedError:
        name = node.origins[-1] if isinstance(node, Operation) and node.origins else "?"
        return UnsupportedError(
            f"Node {name!r}: Cannot skip padding, since positions where {self.mask.name!r} is 0 "
            "may reach others here. Leave out `padding`."
        )

    def _follow(self, node: Operation) -> None:
        if node.kind in (OperatorKind.OPAQUE, OperatorKind.UPDATE):
            raise self.refusal(node)
        operands = zip(node.instance.inputs, node.inputs, strict=True)
        known: dict[te.Source, tuple[Shape, set[Token]]] = {
            tensor: (self.axes[x], self.tokens[x]) for tensor, x in operands if x in self.tokens
        }
        for stage in node.instance.stages:
            assert stage.body is not None
            own = set[Token]()
            for load in (load for load in stage.body.loads if load.source in known):
                axes, tokens = known[load.source]
                own.update(x for token in tokens if (x := self._read(node, token, axes, load)))
            summed = stage.body.axes if isinstance(stage.body, te.Reduce) else ()
            mixed = {x for x in own if any(k in dims.atoms(part) for k in summed for part in x)}
            known[stage] = tuple(axis.index for axis in stage.axes), own - mixed
            for token in mixed:
                self._check_silenced(node, stage, token, own - mixed)
        axes, tokens = known[node.instance.output]
        if node.is_a(ops.softmax):  # Its weights are exactly zero for masked keys, and so right.
            along = {dims.as_atom(axes[axis]) for axis in node["axes"]}
            keys = {token for token in tokens if along & dims.atoms(token[1])}
            self._silent[node] = [(axes, token) for token in keys]
            tokens = tokens - keys
        if tokens:
            self.axes[node], self.tokens[node] = axes, tokens

    def _read(self, node: Operation, token: Token, axes: Shape, load: te.Load) -> Token | None:
        """The token that `load` reads, or None for a fixed position."""
        read = moved(token, axes, load.indices)
        if dims.varies(token[1]) and not dims.varies(read[1]):
            self.read_positions[read[1]] = None
            return None
        atoms, pairs = (
            dims.atoms(token[0]) | dims.atoms(token[1]),
            zip(axes, load.indices, strict=True),
        )
        used = (index for axis, index in pairs if dims.as_atom(axis) in atoms)
        is_plain = all(isinstance(dims.as_atom(x), Variable) or not dims.varies(x) for x in used)
        if not (is_plain or node.is_a(ops.reshape)):
            raise self.refusal(node)
        return read

    def _check_silenced(
        self, node: Operation, stage: te.Tensor, token: Token, rest: set[Token]
    ) -> None:
        body = stage.body
        assert isinstance(body, te.Reduce)
        padded, real = (Assumption(self.mask, token, value, self._silent) for value in (0, 1))
        padded.witnesses = self.masking
        if node.is_a(ops.softmax):
            if stage is not node.instance.stages[0]:
                return  # Its first stage, the maximum, has checked the scores.
        elif body.combiner.name == "add" and is_zero(padded.within(node, body.body)):
            return
        elif not (node.is_a(ops.reduce) and body.combiner.name == "max"):
            raise self.refusal(node)
        if not is_hidden(padded.within(node, body.body)) or is_hidden(real.within(node, body.body)):
            raise self.refusal(node)
        self.reads_empty_rows |= all(sequence != token[0] for sequence, _ in rest)
