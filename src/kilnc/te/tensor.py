"""Tensors: placeholders, and tensors defined element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kilnc import dims, dtypes
from kilnc.dims import Atom, Dim, Polynomial, Requirement, Shape, Variable
from kilnc.dtypes import DType
from kilnc.errors import ExpressionError
from kilnc.te import rewrite, simplify
from kilnc.te.expr import Expr, Load, Operand, Reduce, Source


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Source):
    """A placeholder, or if it has a `body` the tensor whose element at `axes` is `body`."""

    name: str
    shape: Shape
    dtype: DType
    axes: tuple[Variable, ...] = ()
    body: Expr | None = None
    requirements: tuple[Requirement, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def inputs(self) -> list[Tensor]:
        loads = () if self.body is None else self.body.loads
        sources = dict.fromkeys(load.source for load in loads)
        return [source for source in sources if isinstance(source, Tensor)]

    def __getitem__(self, indices: Dim | Expr | Sequence[Dim | Expr]) -> Expr:
        if isinstance(indices, int | Polynomial | Expr):
            indices = (indices,)
        if len(indices) != self.rank:
            raise ExpressionError(
                f"{self.name!r} has {self.rank} axes, but was given {len(indices)} indices."
            )
        positions = tuple(
            simplify.lookup(index, extent) if isinstance(index, Expr) else index
            for index, extent in zip(indices, self.shape, strict=True)
        )
        return Load(self, positions, self.dtype)

    def at(self, indices: Sequence[Dim]) -> Expr:
        """The definition of one element."""
        assert self.body is not None
        return rewrite.substitute(self.body, dict(zip(self.axes, indices, strict=True)))

    def __repr__(self) -> str:
        head = f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.body is None:
            return head
        return f"{head} = [{', '.join(axis.name for axis in self.axes)}] -> {self.body}"


def size_var(name: str) -> Polynomial:
    """A size that is given at each call."""
    return dims.size(name)


def placeholder(shape: Iterable[Dim], dtype: DType | str = "float32", name: str = "x") -> Tensor:
    return Tensor(name, _checked_shape(shape, name), dtypes.as_dtype(dtype))


def reduce_axis(span: tuple[Dim, Dim], name: str = "k") -> Dim:
    """An index that a reduction runs from `span[0]` to below `span[1]`."""
    start, stop = span
    return Variable(name, dims.maximum(stop - start, 0)).dim + start


def compute(
    shape: Iterable[Dim],
    element: Callable[..., Operand],
    name: str = "compute",
    requires: Iterable[Requirement] = (),
) -> Tensor:
    """The tensor whose element at `i, j, ...` is `element(i, j, ...)`."""
    shape = _checked_shape(shape, name)
    names = _axis_names(element, len(shape))
    axes = tuple(map(Variable, names, shape))
    body = simplify.as_expr(element(*(0 if axis.extent == 1 else axis.dim for axis in axes)))
    if isinstance(body, Reduce):
        body = _with_own_axes(body, names)
    _check_scopes(name, axes, body)
    requirements = tuple(needed for needed in requires if not needed.condition.always)
    for needed in requirements:
        if needed.condition.never:
            raise ExpressionError(needed.message.format(*needed.values))
    return Tensor(name, shape, body.dtype, axes, body, requirements)


def _checked_shape(shape: Iterable[Dim], name: str) -> Shape:
    shape = tuple(shape)
    for extent in shape:
        if not isinstance(extent, int | Polynomial) or dims.limits(extent)[1] < 0:
            raise ExpressionError(f"{name!r} cannot have the size {extent!r}, in shape {shape}.")
    return shape


def _axis_names(element: Callable[..., Operand], rank: int) -> list[str]:
    """Axes are called what the function calls its parameters."""
    code = getattr(element, "__code__", None)
    named = list(code.co_varnames[: code.co_argcount]) if code else []
    return [*named, *(f"i{axis}" for axis in range(len(named), rank))][:rank]


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    candidates = (f"{name}{number or ''}" for number in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _with_own_axes(body: Reduce, taken: list[str]) -> Reduce:
    """Fresh reduction axes, so that no two axes of a tensor share a name."""
    fresh: list[Variable] = []
    for axis in body.axes:
        name = unused_name(axis.name, [*taken, *(other.name for other in fresh)])
        fresh.append(Variable(name, axis.extent))
    renaming: dict[Atom, Dim] = {
        old: 0 if old.extent == 1 else new.dim for old, new in zip(body.axes, fresh, strict=True)
    }
    term = rewrite.substitute(body.body, renaming)
    return Reduce(body.operation, term, tuple(fresh), body.dtype, body.strict)


def _check_scopes(name: str, axes: tuple[Variable, ...], body: Expr) -> None:
    if any(isinstance(node, Reduce) and node is not body for node in rewrite.walk(body)):
        raise ExpressionError(
            f"A reduction must be the whole definition of {name!r}. "
            "Give it a tensor of its own, and use that tensor here."
        )
    bound = {*axes, *(body.axes if isinstance(body, Reduce) else ())}
    for atom in body.atoms:
        if isinstance(atom, Variable) and atom not in bound:
            raise ExpressionError(f"{name!r} uses the axis {atom.name!r} without reducing over it.")


def stages_of(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every computed tensor that `outputs` need, producers first."""
    ordered: dict[Tensor, None] = {}

    def visit(tensor: Tensor) -> None:
        if tensor.body is not None and tensor not in ordered:
            for source in tensor.inputs:
                visit(source)
            ordered[tensor] = None

    for output in outputs:
        visit(output)
    return list(ordered)
