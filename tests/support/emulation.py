"""Emulated dot-product instructions and AMX tiles, so that their kernels run on any machine.

Each intrinsic in a kernel's IR is replaced by a function written from Intel's description of the
instruction. AMX is emulated in Python, which also records what the hardware would fault on.
"""

import ctypes
import re
import threading

import numpy as np

from tests.support.systems import IS_WINDOWS

VECTOR_INSTRUCTIONS = """
define internal <16 x float> @flushed(<16 x float> %x) #0 {
  %bits = bitcast <16 x float> %x to <16 x i32>
  %exponent = and <16 x i32> %bits, splat (i32 2139095040)
  %sign = and <16 x i32> %bits, splat (i32 -2147483648)
  %tiny = icmp eq <16 x i32> %exponent, zeroinitializer
  %kept = select <16 x i1> %tiny, <16 x i32> %sign, <16 x i32> %bits
  %result = bitcast <16 x i32> %kept to <16 x float>
  ret <16 x float> %result
}

define internal <16 x float> @half(<32 x i16> %pairs, <16 x i32> %shift) #0 {
  %words = bitcast <32 x i16> %pairs to <16 x i32>
  %moved = shl <16 x i32> %words, %shift
  %upper = and <16 x i32> %moved, splat (i32 -65536)
  %value = bitcast <16 x i32> %upper to <16 x float>
  %result = call <16 x float> @flushed(<16 x float> %value)
  ret <16 x float> %result
}

define internal <16 x float> @emulated.dpbf16ps.512(
    <16 x float> %sums, <32 x i16> %a, <32 x i16> %b) #0 {
  %a1 = call <16 x float> @half(<32 x i16> %a, <16 x i32> zeroinitializer)
  %b1 = call <16 x float> @half(<32 x i16> %b, <16 x i32> zeroinitializer)
  %a0 = call <16 x float> @half(<32 x i16> %a, <16 x i32> splat (i32 16))
  %b0 = call <16 x float> @half(<32 x i16> %b, <16 x i32> splat (i32 16))
  %odd = fmul <16 x float> %a1, %b1
  %even = fmul <16 x float> %a0, %b0
  %first = fadd <16 x float> %sums, %odd
  %second = fadd <16 x float> %first, %even
  %result = call <16 x float> @flushed(<16 x float> %second)
  ret <16 x float> %result
}

define internal <16 x i16> @emulated.cvtneps2bf16.512(<16 x float> %given) #0 {
  %x = call <16 x float> @flushed(<16 x float> %given)
  %bits = bitcast <16 x float> %x to <16 x i32>
  %upper = lshr <16 x i32> %bits, splat (i32 16)
  %odd = and <16 x i32> %upper, splat (i32 1)
  %bias = add <16 x i32> %odd, splat (i32 32767)
  %sum = add <16 x i32> %bits, %bias
  %nearest = lshr <16 x i32> %sum, splat (i32 16)
  %quiet = or <16 x i32> %upper, splat (i32 64)
  %nan = fcmp uno <16 x float> %x, %x
  %chosen = select <16 x i1> %nan, <16 x i32> %quiet, <16 x i32> %nearest
  %result = trunc <16 x i32> %chosen to <16 x i16>
  ret <16 x i16> %result
}
"""

SATURATING_PAIRS = """
define internal <32 x i16> @emulated.pmaddubs.w.512(<64 x i8> %a, <64 x i8> %b) #0 {
  %unsigned = bitcast <64 x i8> %a to <32 x i16>
  %signed = bitcast <64 x i8> %b to <32 x i16>
  %a0 = and <32 x i16> %unsigned, splat (i16 255)
  %a1 = lshr <32 x i16> %unsigned, splat (i16 8)
  %raised = shl <32 x i16> %signed, splat (i16 8)
  %b0 = ashr <32 x i16> %raised, splat (i16 8)
  %b1 = ashr <32 x i16> %signed, splat (i16 8)
  %even = mul <32 x i16> %a0, %b0
  %odd = mul <32 x i16> %a1, %b1
  %sum = call <32 x i16> @llvm.sadd.sat.v32i16(<32 x i16> %even, <32 x i16> %odd)
  ret <32 x i16> %sum
}
"""


def integer_dot(name, lanes, group, extensions, accumulates):
    """IR for a function whose lanes each sum the products of `group` neighbouring elements."""
    narrow, wide = f"<{lanes * group} x i{32 // group}>", f"<{lanes * group} x i32>"
    sums = f"<{lanes} x i32>"
    first = f"{sums} %start, " * accumulates
    lines = [
        f"define internal {sums} @emulated.{name}({first}{narrow} %a, {narrow} %b) #0 {{",
        f"%left = {extensions[0]} {narrow} %a to {wide}",
        f"%right = {extensions[1]} {narrow} %b to {wide}",
        f"%all = mul {wide} %left, %right",
        f"%sum0 = add {sums} zeroinitializer, {'%start' if accumulates else 'zeroinitializer'}",
    ]
    for at in range(group):
        picks = ", ".join(f"i32 {lane * group + at}" for lane in range(lanes))
        lines.append(f"%part{at} = shufflevector {wide} %all, {wide} poison, {sums} <{picks}>")
        lines.append(f"%sum{at + 1} = add {sums} %sum{at}, %part{at}")
    return "\n".join(["", *lines, f"ret {sums} %sum{group}", "}", ""])


INTEGER_DOTS = {
    "vpdpbusd.512": (16, 4, ("zext", "sext"), True),
    "vpdpbusd.256": (8, 4, ("zext", "sext"), True),
    "pmaddw.d.512": (16, 2, ("sext", "sext"), False),
}


class AmxEmulator:
    """The tile registers of each thread. `faults` lists what would have been fatal."""

    def __init__(self):
        self.faults, self.products, self.tiles_of = [], 0, {}

    @property
    def tiles(self):
        return self.tiles_of[threading.get_native_id()]

    def tile(self, number):
        assert self.tiles[number].size, f"tile {number} is not configured"
        return self.tiles[number]

    def ldtilecfg(self, address):
        data = ctypes.string_at(address, 64)
        assert data[:16] == b"\1" + bytes(15) and not any(data[32:48] + data[56:])
        shapes = list(zip(data[48:56], np.frombuffer(data[16:32], "<u2"), strict=True))
        assert all(rows <= 16 and size <= 64 and bool(rows) == bool(size) for rows, size in shapes)
        self.tiles_of[threading.get_native_id()] = [np.zeros(shape, np.uint8) for shape in shapes]

    def tilerelease(self):
        self.tiles_of.pop(threading.get_native_id(), None)

    def tilezero(self, number):
        self.tile(number)[...] = 0

    def memory(self, number, address, pitch):
        rows, size = self.tile(number).shape
        run = (ctypes.c_uint8 * ((rows - 1) * pitch + size)).from_address(address)
        return np.ndarray((rows, size), np.uint8, run, strides=(pitch, 1))

    def tileloadd64(self, number, address, pitch):
        self.tile(number)[...] = self.memory(number, address, pitch)

    def tilestored64(self, number, address, pitch):
        self.memory(number, address, pitch)[...] = self.tile(number)

    def operands(self, numbers):
        assert len(set(numbers)) == 3
        sums, left, right = map(self.tile, numbers)
        assert sums.shape == (len(left), right.shape[1]) and left.shape[1] == 4 * len(right)
        self.products += 1
        return sums, left, right

    @staticmethod
    def unpacked(words, group):
        return (
            words.reshape(len(words), -1, group).transpose(0, 2, 1).reshape(group * len(words), -1)
        )

    def tdpbf16ps(self, *numbers):
        sums, left, right = self.operands(numbers)
        left, right = ((x.view("<u2").astype("<u4") << 16).view("<f4") for x in (left, right))
        with np.errstate(all="ignore"):
            sums.view("<f4")[...] += left @ self.unpacked(right, 2)

    def tdpbusd(self, *numbers):
        sums, left, right = self.operands(numbers)
        sums.view("<i4")[...] += left.astype("<i4") @ self.unpacked(right.view("i1"), 4)

    def callback(self, method, *parameters):
        def guarded(*arguments):
            try:
                method(*arguments)
            except (AssertionError, KeyError, ValueError) as error:
                self.faults.append(f"{method.__name__}{arguments}: {error!r}")

        return ctypes.CFUNCTYPE(None, *parameters)(guarded)


UNIT = AmxEmulator()
_TILE, _WORD = ctypes.c_int8, ctypes.c_int64
_CALLBACKS = {
    method.__name__: UNIT.callback(method, *parameters)
    for method, *parameters in (
        (UNIT.ldtilecfg, _WORD),
        (UNIT.tilerelease,),
        (UNIT.tilezero, _TILE),
        (UNIT.tileloadd64, _TILE, _WORD, _WORD),
        (UNIT.tilestored64, _TILE, _WORD, _WORD),
        (UNIT.tdpbf16ps, _TILE, _TILE, _TILE),
        (UNIT.tdpbusd, _TILE, _TILE, _TILE),
    )
}


def emulated(text):
    """A module's IR, rewritten to need no AVX-512, VNNI or AMX."""
    for name, callback in _CALLBACKS.items():
        address = ctypes.cast(callback, ctypes.c_void_p).value
        text = text.replace(
            f"call void @llvm.x86.{name}",
            f"call {'win64cc' * IS_WINDOWS} void inttoptr (i64 {address} to ptr)",
        )
    text = re.sub(r"declare .* @llvm\.x86\.(avx512bf16|tile|ldtile|tdp).*", "", text)
    for name, form in INTEGER_DOTS.items():
        if (intrinsic := f"@llvm.x86.avx512.{name}") in text:
            text = re.sub(f"declare .* {intrinsic}.*", "", text)
            text = text.replace(intrinsic, f"@emulated.{name}") + integer_dot(name, *form)
    if (intrinsic := "@llvm.x86.avx512.pmaddubs.w.512") in text:
        text = re.sub(f"declare .* {intrinsic}.*", "", text)
        text = text.replace(intrinsic, "@emulated.pmaddubs.w.512") + SATURATING_PAIRS
    if "@llvm.x86.avx512bf16" not in text:
        return text
    text = text.replace("@llvm.x86.avx512bf16", "@emulated").replace(" x bfloat>", " x i16>")
    return text + VECTOR_INSTRUCTIONS
