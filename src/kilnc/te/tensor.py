"""Tensors: placeholders, and tensors defined element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from kilnc.base import dims, dtypes
from kilnc.base.dims import Atom, Dim, Polynomial, Requirement, Shape, Symbol, Variable
from kilnc.base.dtypes import DType, TypeLike
from kilnc.base.errors import ExpressionError
from kilnc.base.traversal import topological
from kilnc.te import printer, rewrite, simplify
from kilnc.te.expr import Expr, Load, Lookup, Operand, Put, Reduce, Source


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
    def ndim(self) -> int:
        return self.rank

    @property
    def sizes(self) -> list[Symbol]:
        """The dynamic dimensions in its shape and its definition."""
        summed = self.body.axes if isinstance(self.body, Reduce) else ()
        used = () if self.body is None else self.body.atoms
        return dims.symbols(
            [*self.shape, *(axis.extent for axis in summed), *(atom.dim for atom in used)]
        )

    @property
    def inputs(self) -> list[Tensor]:
        loads = () if self.body is None else self.body.loads
        sources = dict.fromkeys(load.source for load in loads)
        return [source for source in sources if isinstance(source, Tensor)]

    def __getitem__(self, indices: Dim | Expr | Sequence[Dim | Expr]) -> Expr:
        if not isinstance(indices, tuple | list):
            indices = (indices,)  # type: ignore[assignment]
        assert isinstance(indices, Sequence)
        if len(indices) != self.rank:
            raise ExpressionError(
                f"{self.name!r} has {self.rank} axes, but was given {len(indices)} indices."
            )
        return Load(self, tuple(map(self._position, indices, self.shape)), self.dtype)

    __iter__ = None  # Python would otherwise try 0, 1, 2, ... for ever.

    def _refuse(self, *_: object) -> NoReturn:
        raise ExpressionError(f"{self.name!r} is a whole tensor. Index it to get an element.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def _position(self, index: Dim | Expr, extent: Dim) -> Dim:
        if (position := as_size(index)) is not None:
            return position
        if not isinstance(index, Expr):
            raise ExpressionError(f"{self.name!r} takes one integer for each axis, not {index!r}.")
        return simplify.lookup(index, extent)

    def at(self, indices: Sequence[Dim]) -> Expr:
        """The definition of one element."""
        assert self.body is not None
        return rewrite.substitute(self.body, dict(zip(self.axes, indices, strict=True)))

    def __repr__(self) -> str:
        head = f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.body is None:
            return head
        axes = (f"{x} < {x.extent}" if isinstance(self.body, Put) else x.name for x in self.axes)
        return f"{head} = [{', '.join(axes)}] -> {self.body}"


def as_size(value: object) -> Dim | None:
    """An index or a size, however it is given, unless it is read from data."""
    if isinstance(value, Expr):
        return simplify.as_dim(value)
    if isinstance(value, np.integer):
        return int(value)
    return value if isinstance(value, int | Polynomial) else None


def placeholder(shape: Iterable[Dim], dtype: TypeLike = "float32", name: str = "x") -> Tensor:
    """An input."""
    return Tensor(str(name), checked_shape(shape, name), dtypes.as_dtype(dtype))


def tabulate(
    shape: Iterable[Dim],
    element: Callable[..., Operand],
    name: str = "compute",
    requires: Iterable[Requirement] = (),
) -> Tensor:
    """`compute` for the compiler's own operators: `element` gets its indices as `Dim`s."""
    axes = new_axes(checked_shape(shape, name), element)
    body = simplify.as_expr(element(*(axis.index for axis in axes)))
    requirements = tuple(needed for needed in requires if not needed.condition.always)
    for needed in requirements:
        if needed.condition.never:
            raise ExpressionError(needed.message.format(*needed.values))
    return defined_as(name, axes, body, requirements)


def updated(
    extents: Shape,
    change: Callable[..., tuple[Expr, Expr]],
    name: str,
    requires: Iterable[Requirement] = (),
) -> Tensor:
    """An in-place update. `change(i, j, ...)` gives an element of a tensor, and its new value.

    The result aliases the updated tensor.
    """

    def put(*at: Dim) -> Expr:
        place, value = change(*at)
        assert isinstance(place, Load)
        return Put(place, simplify.unify(place, value)[1], place.dtype)

    changes = tabulate(extents, put, name, requires)
    assert isinstance(changes.body, Put)
    return replace(changes, shape=changes.body.place.source.shape)


def defined_as(
    name: str, axes: tuple[Variable, ...], body: Expr, requirements: tuple[Requirement, ...] = ()
) -> Tensor:
    """A tensor with this `body`. Each reduction nested in it is hoisted into a stage of its own."""

    def hoisted(node: Expr, context: rewrite.Context) -> Expr:
        if not isinstance(node, Reduce):
            return node
        if (node, context) not in made:
            made[node, context] = _hoisted(name, axes, node, context)
        return made[node, context]

    made: dict[tuple[Expr, rewrite.Context], Expr] = {}
    term = body.body if isinstance(body, Reduce) else body
    parts = [term, *(atom.value for atom in term.atoms if isinstance(atom, Lookup))]
    if any(isinstance(node, Reduce) for part in parts for node in rewrite.walk(part)):
        term = rewrite.map_in_context(term, hoisted)
    body = _with_own_axes(body, term, axes) if isinstance(body, Reduce) else term
    bound = {*axes, *(body.axes if isinstance(body, Reduce) else ())}
    for atom in body.atoms:
        if isinstance(atom, Variable) and atom not in bound:
            raise ExpressionError(f"{name!r} uses the axis {atom.name!r} without reducing over it.")
    return Tensor(name, tuple(axis.extent for axis in axes), body.dtype, axes, body, requirements)


def _hoisted(name: str, axes: tuple[Variable, ...], node: Reduce, context: rewrite.Context) -> Expr:
    """A load of a new tensor that holds `node` for each value of the axes that it depends on."""
    around = tuple(
        (condition, holds)
        for condition, holds in context
        if all(dims.atoms(margin).isdisjoint(node.axes) for margin in condition.margins)
    )
    term = rewrite.under_guards(node.body, around, node.combiner.identity)
    free = {atom for atom in term.atoms if isinstance(atom, Variable)} - set(node.axes)
    outer = sorted(free, key=lambda axis: (axis not in axes, axis.number))
    own = _renamed(outer, ())
    term = rewrite.substitute(term, _renaming(outer, own))
    reduction = Reduce(node.combiner, term, node.axes, node.dtype, node.strict)
    kind = printer.REDUCTION_NAMES.get(node.combiner.name, node.combiner.name)
    return defined_as(f"{name}.{kind}", own, reduction)[[axis.dim for axis in outer]]


def checked_shape(shape: Iterable[Dim], name: str) -> Shape:
    given = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    sizes = [size for size in map(as_size, given) if size is not None and not dims.varies(size)]
    if len(sizes) < len(given) or any(dims.limits(size)[1] < 0 for size in sizes):
        raise ExpressionError(
            f"{name!r} cannot have the shape {given}. Sizes are whole numbers from 0 up, or made "
            "from te.size_var."
        )
    return tuple(sizes)


def new_axes(shape: Shape, element: Callable[..., Operand]) -> tuple[Variable, ...]:
    return tuple(map(Variable, _axis_names(element, len(shape)), shape))


def _axis_names(element: Callable[..., Operand], rank: int) -> list[str]:
    """Axes are called what the function calls its parameters."""
    code = getattr(element, "__code__", None)
    named = list(code.co_varnames[: code.co_argcount]) if code else []
    return [*named, *(f"i{axis}" for axis in range(len(named), rank))][:rank]


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    candidates = (f"{name}{number or ''}" for number in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _renamed(axes: Iterable[Variable], beside: Iterable[Variable]) -> tuple[Variable, ...]:
    """Fresh axes, so that no two of a tensor share a name."""
    fresh: list[Variable] = []
    for axis in axes:
        taken = (other.name for other in (*beside, *fresh))
        fresh.append(Variable(unused_name(axis.name, taken), axis.extent))
    return tuple(fresh)


def _renaming(old: Iterable[Variable], new: Iterable[Variable]) -> dict[Atom, Dim]:
    return {one: other.index for one, other in zip(old, new, strict=True)}


def _with_own_axes(body: Reduce, term: Expr, axes: tuple[Variable, ...]) -> Reduce:
    if not set(axes).isdisjoint(body.axes):
        raise ExpressionError(
            f"{body} reduces over an axis of its own result. Make one with te.reduce_axis."
        )
    fresh = _renamed(body.axes, axes)
    term = rewrite.substitute(term, _renaming(body.axes, fresh))
    return Reduce(body.combiner, term, fresh, body.dtype, body.strict)


def stages_of(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every computed tensor that `outputs` need, producers first."""
    return [tensor for tensor in topological(outputs) if tensor.body is not None]


def map_tensors(tensors: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Copies of `tensors`, with `change` applied to each of them and to each stage in between.

    `change` gets the placeholders first, then each stage, rewritten to read the changed tensors.
    """
    changed: dict[Source, Tensor] = {}

    def load(source: Source, indices: Shape) -> Expr:
        if source not in changed:
            raise ExpressionError(
                f"{source.name!r} is read, but is not among the arguments. Add it."
            )
        return changed[source][indices]

    for tensor in [tensor for tensor in tensors if tensor.body is None] + stages_of(tensors):
        body = None if tensor.body is None else rewrite.replace_loads(tensor.body, load)
        changed[tensor] = change(replace(tensor, body=body))
    return [changed[tensor] for tensor in tensors]
