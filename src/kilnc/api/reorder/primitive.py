"""The `Reorder` class, which follows the semantics of oneDNN's reorder primitive."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kilnc.api.reorder import arguments, kernels
from kilnc.api.reorder.arguments import MemoryDescriptor
from kilnc.api.reorder.kernels import CopyProblem, Dims, KernelCall
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, UnsupportedError
from kilnc.compiler.kernel import compiling, generate_code
from kilnc.compiler.standalone.prepare import kernel_target
from kilnc.ir.layout import FACTORS, Conversion, Groups, parse_oflag
from kilnc.runtime.gpu import device_for
from kilnc.runtime.gpu.arrays import AnyArray, clear, may_overlap
from kilnc.runtime.native.thread_pool import thread_count

_MAX_CACHED_SHAPES = 256


@dataclass(frozen=True)
class _BufferSizes:
    """The byte and element counts that follow from one value of `dims`."""

    src_bytes: int
    data_bytes: int
    offsets: list[int]  # Of each table, and then of the end.
    counts: dict[str, int]  # Of each kind of scale and zero point.


@dataclass(frozen=True)
class _Calls:
    copy: KernelCall
    tables: list[KernelCall]
    nibbles: dict[str, KernelCall]  # 4-bit elements are unpacked first, and packed afterwards.


class Reorder:
    """Copies a tensor into another layout and type. Any number of threads may call it at once.

    Args:
        dims: The logical shape. `None` is a dynamic dimension, given at each call.
        stag, dtag: oneDNN's format tags, such as `"acdb"`, `"nChw16c"` or `"aBx16b"`.
        sdt, ddt: oneDNN's names for types, such as `"bf16"` or `"s8"`.
        src_scale_mask, dst_scale_mask: Bit d says that the scales vary along dimension d.
        sum: The sum post-op: `out`'s old contents, times this factor, are added.
        oflag: Compensation tables to append, such as `"s8s8_comp:1+zp_comp:1"`.
        scale_adjust: A final factor applied to every element.
        src_strides, dst_strides: In elements, in place of that side's tag.
        src_zero_point_mask, dst_zero_point_mask: As for scales.
        src_scale_groups, src_zero_point_groups: Tiles of the last two axes that share a value.
        target: As for `build`. With `"cuda"`, `src` and `out` may each be in either memory.
    """

    def __init__(
        self,
        dims: Sequence[int | None],
        stag: str = "abx",
        dtag: str = "abx",
        sdt: str = "f32",
        ddt: str = "f32",
        src_scale_mask: int | None = None,
        dst_scale_mask: int | None = None,
        sum: float | None = None,
        oflag: str | None = None,
        scale_adjust: float = 1.0,
        threads: int | None = None,
        *,
        src_strides: Sequence[int] | None = None,
        dst_strides: Sequence[int] | None = None,
        src_zero_point_mask: int | None = None,
        dst_zero_point_mask: int | None = None,
        src_scale_groups: Sequence[int] | None = None,
        src_zero_point_groups: Sequence[int] | None = None,
        target: str = "host",
    ) -> None:
        self.dims = arguments.checked_dims(dims)
        rank = len(self.dims)
        self._source = MemoryDescriptor.of("src", stag, sdt, src_strides, rank)
        self._destination = MemoryDescriptor.of("dst", dtag, ddt, dst_strides, rank)
        self._target = kernel_target(target, threads)
        self._sum = arguments.checked_factor("sum", 0.0 if sum is None else sum)
        self._adjust = arguments.checked_factor("scale_adjust", scale_adjust)
        masks = {
            "src_zero_point": (src_zero_point_mask, src_zero_point_groups),
            "src_scales": (src_scale_mask, src_scale_groups),
            "dst_scales": (dst_scale_mask, None),
            "dst_zero_point": (dst_zero_point_mask, None),
        }
        self._groups: dict[str, Groups] = {
            name: arguments.checked_groups(name, mask, tile, rank)
            for name, (mask, tile) in masks.items()
            if mask is not None or tile is not None
        }
        self._check_zero_points(self._groups)
        flags = parse_oflag(arguments.checked_text("oflag", oflag or ""))
        self._tables = [self._checked_table(name, mask) for name, mask in flags]
        self._size_cache: dict[Dims, _BufferSizes] = {}
        self._calls: dict[tuple[str, ...], _Calls] = {}
        if None not in self.dims:
            self.sizes()

    def __repr__(self) -> str:
        return f"<reorder of {self.dims} from {self._source} to {self._destination}>"

    @property
    def threads(self) -> int:
        return self._target.threads

    @property
    def src_bytes(self) -> int:
        return self.sizes()[0]

    @property
    def dst_bytes(self) -> int:
        """The destination's bytes, compensation tables included."""
        return self.sizes()[1]

    def sizes(self, dims: Sequence[int] | None = None) -> tuple[int, int]:
        """The bytes of the source and of the destination, at these values of `dims`."""
        sizes = self._sizes_for(arguments.bound_dims(self.dims, dims))
        return sizes.src_bytes, sizes.offsets[-1]

    def compile(self) -> None:
        """Compile the kernels now, instead of at the first call."""
        compile_reorders([self])

    def show(self, level: str = "loops") -> str:
        """The copy kernel at a level of the IR, as in `BuiltKernel.show`."""
        with compiling():
            return self._calls_for(tuple(self._groups)).copy.lazy.kernel.show(level)

    def __call__(
        self,
        src: Any,
        out: Any = None,
        src_scales: Any = None,
        dst_scales: Any = None,
        src_zero_point: Any = 0,
        dst_zero_point: Any = 0,
        dims: Sequence[int] | None = None,
        threads: int | None = None,
    ) -> Any:
        """Returns `out`, or a new flat array of bytes. An invalid call writes nothing."""
        shape = arguments.bound_dims(self.dims, dims)
        sizes = self._sizes_for(shape)
        count = self.threads if threads is None else thread_count(threads)
        parameters = arguments.checked_parameters(
            sizes.counts,
            src_zero_point=src_zero_point,
            src_scales=src_scales,
            dst_scales=dst_scales,
            dst_zero_point=dst_zero_point,
        )
        calls = self._calls_for(tuple(parameters))
        device = device_for(self._target) if self._target.gpu else None
        inputs = {"src": self._source.buffer(src, shape, sizes.src_bytes, device), **parameters}
        if out is None and self._sum:
            raise InputError("A reorder with a sum needs out, whose contents it adds to.")
        result: AnyArray
        if out is None:
            result = arguments.new_buffer(sizes.offsets[-1], bool(self._destination.strides))
        else:
            result = self._destination.buffer(out, shape, sizes.offsets[-1], device)
            for name, other in inputs.items():
                if may_overlap(result, other):
                    raise InputError(f"out shares memory with {name}. Give it an array of its own.")
        if result.size:
            offsets = sizes.offsets
            data = result[: sizes.data_bytes] if calls.tables else result
            self._copy(calls, list(inputs.values()), data, shape, count)
            for table, offset, end in zip(calls.tables, offsets, offsets[1:], strict=False):
                table([data, result[offset:end]], shape, count)
            if sizes.data_bytes < offsets[0]:
                clear(result[sizes.data_bytes : offsets[0]], device)
        return result if out is None else out

    def _copy(
        self, calls: _Calls, inputs: list[AnyArray], result: AnyArray, shape: Dims, threads: int
    ) -> None:
        def unpacked(packed: AnyArray) -> Array:
            codes = arguments.new_buffer(2 * packed.size)
            calls.nibbles["unpack"]([packed, codes], packed.shape, threads)
            return codes

        written, destination = result, self._destination
        if self._source.is_packed:
            inputs[0] = unpacked(inputs[0])
        if destination.is_packed:
            is_kept = self._sum or destination.strides
            codes = unpacked(result) if is_kept else arguments.new_buffer(2 * result.size)
            if not destination.strides:
                codes[destination.elements(shape) :] = 0
            written = codes if destination.strides else codes[: destination.elements(shape)]
        calls.copy([*inputs, *[written] * (2 if self._sum else 1)], shape, threads)
        if destination.is_packed:
            calls.nibbles["pack"]([codes, result], result.shape, threads)

    def _calls_for(self, names: tuple[str, ...]) -> _Calls:
        """`names` are the call's scales and zero points. A zero point of 0 counts as absent."""
        if names not in self._calls:
            self._check_zero_points(names)
            with compiling():
                self._calls[names] = self._make_calls(names)
        return self._calls[names]

    def _make_calls(self, names: tuple[str, ...]) -> _Calls:
        source, destination, target = self._source, self._destination, self._target
        groups = tuple((name, self._groups.get(name, (0,) * len(self.dims))) for name in names)
        elements = source.element, destination.element
        conversion = Conversion(*elements, groups, self._sum, self._adjust)
        tags, strides = (source.tag, destination.tag), (source.strides, destination.strides)
        nibbles = ("unpack", "pack") if source.is_packed or destination.is_packed else ()
        return _Calls(
            kernels.copy_call(CopyProblem(self.dims, tags, strides, conversion), target),
            [kernels.compensation_call(self.dims, tags[1], *x, target) for x in self._tables],
            {name: kernels.nibble_call(name == "pack", target) for name in nibbles},
        )

    def _check_zero_points(self, names: Collection[str]) -> None:
        for side in (self._source, self._destination):
            if f"{side.name}_zero_point" in names and side.element.is_float:
                raise InputError(f"A zero point needs integers, but {side.name} is {side.type}.")
        if self._sum and "dst_zero_point" in names:
            raise InputError("A reorder cannot have both a sum and a dst_zero_point.")

    def _checked_table(self, name: str, mask: int) -> tuple[Groups, int]:
        """The axes that a compensation table keeps, and its factor."""
        destination = self._destination
        if destination.type != "s8" or destination.strides:
            raise UnsupportedError(f"{name} needs an s8 destination with a tag, not {destination}.")
        return arguments.checked_groups(name, mask, None, len(self.dims)), FACTORS[name]

    def _sizes_for(self, shape: Dims) -> _BufferSizes:
        if (sizes := self._size_cache.get(shape)) is None:
            self._destination.check_strides(shape)
            offsets = [data := self._destination.bytes(shape)]
            if self._tables and data:
                lengths = (self._destination.table_bytes(shape, kept) for kept, _ in self._tables)
                offsets = list(itertools.accumulate(lengths, initial=data + -data % 4))
            groups = self._groups.items()
            counts = {name: arguments.parameter_count(name, each, shape) for name, each in groups}
            if len(self._size_cache) >= _MAX_CACHED_SHAPES:
                self._size_cache.clear()
            sizes = _BufferSizes(self._source.bytes(shape), data, offsets, counts)
            self._size_cache[shape] = sizes
        return sizes


def compile_reorders(reorders: Iterable[Reorder]) -> None:
    """Compiles many reorders at once, so that LLVM's work overlaps with lowering."""
    calls = (reorder._calls_for(tuple(reorder._groups)) for reorder in reorders)
    flat = [x for each in calls for x in (each.copy, *each.tables, *each.nibbles.values())]
    with compiling():
        generate_code(call.lazy.kernel for call in flat)
