"""Sharing a kernel among calls that differ a little: the differences become its parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress

from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.fusion.bodies import Body, SizeParameters, common_factor
from kilnc.compiler.graph.nodes import Node


def _families(bodies: Iterable[Body], blanked: Callable[[Body], Body]) -> Iterable[list[Body]]:
    """The bodies, grouped by what is left of them after `blanked`."""
    families: dict[Hashable, list[Body]] = defaultdict(list)
    for body in bodies:
        families[blanked(body).signature].append(body)
    return families.values()


def pass_differing_scalars(bodies: Iterable[Body]) -> Iterator[Body]:
    """Layers that differ only in their scales, as quantized ones do, read those as weights."""
    for family in _families(bodies, lambda body: body.reading(body.scalars)):
        scalars = [body.scalars for body in family]
        differ = [len({x.scalar for x in peers}) > 1 for peers in zip(*scalars, strict=True)]
        for body, own in zip(family, scalars, strict=True):
            yield body.reading(list(compress(own, differ)))


def pass_differing_offsets(bodies: Iterable[Body]) -> Iterator[Body]:
    """The steps of an unrolled loop, or the parts of a wide split, take their offsets as sizes."""
    for family in _families(bodies, lambda body: body.with_offsets([0] * len(body.offsets))):
        offsets = [tuple(body.offsets) for body in family]
        is_many = len(set(offsets)) >= costs.MIN_SHARED_OFFSETS
        if not (is_many and all(map(dims.is_nonnegative, chain(*offsets)))):
            yield from family
            continue
        peers = [{*values} for values in zip(*offsets, strict=True)]
        factors = [common_factor(values) * (len(values) > 1) for values in peers]
        for body, own in zip(family, offsets, strict=True):
            parameters = SizeParameters(typical=0)
            pairs = zip(own, factors, strict=True)
            general = body.with_offsets(parameters.new(x, n) if n else x for x, n in pairs)
            yield replace(general, bindings=parameters.bindings)


def pass_differing_extents(bodies: Iterable[Body], lanes: int) -> Iterator[Body]:
    """For cold kernels, which can spare the speed that constant extents give.

    mean([n, 96, h, w]), mean([n, 24, 2*h, 2*w])    ->    mean([n, 8*c, p, q])
    """
    general = (x for x in bodies if x.takes_any_extents and not _needs_its_extents(x, lanes))
    for family in _families(general, lambda body: body.map_extents(_blank)):
        # Extents that are equal in every call stay equal, so nothing seems to need broadcasting.
        columns = list(zip(*(body.extents for body in family), strict=True))
        differing = [column for column in dict.fromkeys(columns) if len(set(column)) > 1]
        if differing and all(map(dims.is_nonnegative, chain(*differing))):
            for member, body in enumerate(family):
                yield _with_parameters(body, member, columns, differing, lanes)


def _with_parameters(
    body: Body, member: int, columns: list[Shape], differing: list[Shape], lanes: int
) -> Body:
    parameters, names = SizeParameters(typical=1), dict[Shape, Dim]()
    for column in differing:
        factor = common_factor([*column, lanes])  # Whole vectors need no mask.
        typical = max(map(dims.typical, column)) // factor
        names[column] = parameters.new(column[member], factor, typical)
    extents = (names.get(column, column[member]) for column in columns)
    return replace(body.map_extents(lambda _: next(extents)), bindings=parameters.bindings)


def _blank(extent: Dim) -> Dim:
    """0 and 1 change the loops, so they set a family apart."""
    return extent if extent in (0, 1) else 2


def _needs_its_extents(body: Body, lanes: int) -> bool:
    """Whether parameters would make it many times slower.

    They would hide that an axis is too short for a vector, or is a sum or a product of others.
    """

    def axes(node: Node) -> list[Dim]:
        return [extent for extent in node.shape if extent != 1]

    has_short_axis = any(x in range(lanes) for node in body.shapes for x in axes(node))
    return has_short_axis or any(
        axes(node) != axes(node.inputs[0])
        for node in body.attributes
        if node.is_a(ops.reshape) or (node.is_a(ops.pad) and node is not body.root)
    )
