"""Several operators as one, so that what passes between them is never stored."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from kilnc import te
from kilnc.base.dims import Shape
from kilnc.compiler.ops.elementwise import Operator
from kilnc.te import Expr, Tensor


class Call(NamedTuple):
    operator: Operator
    operands: tuple[int, ...]  # The formula's inputs are numbered first, and then its calls.
    attributes: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return f"{self.operator.__name__}{list(self.operands)}"


def formula(*inputs: Tensor, calls: tuple[Call, ...]) -> Tensor:
    """The last of `calls`. The others must be views or elementwise, and are inlined into it."""
    values = list(inputs)
    for call in calls:
        values.append(call.operator(*(values[at] for at in call.operands), **dict(call.attributes)))
    inlined = values[len(inputs) : -1]
    own: dict[te.Source, Tensor] = {}

    def element(source: te.Source, at: Shape) -> Expr | None:
        if source in own:
            return own[source][at]
        assert isinstance(source, Tensor)
        return te.replace_loads(source.at(at), element) if source in inlined else None

    for stage in te.stages_of(values[-1:]):
        if stage.body is not None and stage not in inlined:
            own[stage] = replace(stage, body=te.replace_loads(stage.body, element))
    needed = (
        requirement for tensor in (*inlined, values[-1]) for requirement in tensor.requirements
    )
    return replace(own[values[-1]], requirements=tuple(needed))
