"""Linking object code into the process, and what that code may ask of a system."""

import ctypes
import math
import re
import threading
import weakref

import numpy as np
import pytest

from kilnc.base import dtypes, target
from kilnc.base.errors import ArtifactError
from kilnc.base.system.interface import C_FUNCTIONS
from kilnc.compiler.codegen import machine
from kilnc.compiler.codegen.arithmetic import operate
from kilnc.compiler.codegen.conversions import cast, from_memory, memory_type, to_memory
from kilnc.runtime.native.linker import Image
from kilnc.runtime.native.loader import Library, function_at
from kilnc.te.primitives import PRIMITIVES
from tests.support.objects import imports_of

WORD = ctypes.c_int64


def compiled(text, architecture=None):
    module = machine.new_module(
        built_for := target.baseline(architecture or target.host_architecture())
    )
    module.definitions.append(text)
    return machine.object_code(module, built_for)


def test_objects_reach_their_own_data_and_one_anothers():
    first = """
    @counter = global i64 0
    @steps = internal constant [3 x i64] [i64 1, i64 20, i64 300]
    define i64 @count(i64 %at) #0 {
      %place = getelementptr i64, ptr @steps, i64 %at
      %step = load i64, ptr %place
      %old = atomicrmw add ptr @counter, i64 %step seq_cst
      ret i64 %old
    }"""
    second = """
    @counter = external global i64
    @table = global ptr @count
    declare i64 @count(i64)
    define i64 @twice(i64 %a, i64 %b) #0 {
      call i64 @count(i64 %a)
      %function = load ptr, ptr @table
      call i64 %function(i64 %b)
      %total = load i64, ptr @counter
      ret i64 %total
    }"""
    library = Library(map(compiled, [second, first]), "twice")
    twice = function_at(library.address, WORD, WORD, WORD)
    assert (twice(0, 2), twice(1, 1)) == (301, 341)


def test_six_arguments_arrive_in_order():
    parameters = ", ".join(f"i64 %p{at}" for at in range(6))
    digits = (
        f"%t{at} = mul i64 %s{at}, 10\n%s{at + 1} = add i64 %t{at}, %p{at}" for at in range(6)
    )
    body = "\n".join(["%s0 = add i64 0, 0", *digits, "ret i64 %s6"])
    library = Library([compiled(f"define i64 @f({parameters}) #0 {{{body}}}")], "f")
    assert function_at(library.address, *[WORD] * 7)(1, 2, 3, 4, 5, 6) == 123456


@pytest.mark.parametrize("name", [name for name in C_FUNCTIONS if not name.startswith("mem")])
def test_each_maths_function_is_there_and_right(name):
    type_, *parameters = C_FUNCTIONS[name]
    dtype, plain = (np.float32, name[:-1]) if type_ == "float" else (np.float64, name)
    arguments = ", ".join(f"{type_} %x{at}" for at in range(len(parameters)))
    library = Library(
        [
            compiled(f"""
    declare {type_} @{name}({arguments})
    define void @f(ptr %first, ptr %second) #0 {{
      %x0 = load {type_}, ptr %first
      %x1 = load {type_}, ptr %second
      %result = call {type_} @{name}({arguments})
      store {type_} %result, ptr %first
      ret void
    }}""")
        ],
        "f",
    )
    x, y = np.array([0.5], dtype), np.array([0.375], dtype)
    function_at(library.address, None, WORD, WORD)(x.ctypes.data, y.ctypes.data)
    expected = round if plain == "roundeven" else getattr(math, plain)
    assert x[0] == pytest.approx(expected(*[0.5, 0.375][: len(parameters)]), 1e-6)


@pytest.mark.parametrize("name", ["portable", "x86-64-v2", "x86-64-v4", "aarch64", "aarch64-bf16"])
def test_arithmetic_imports_only_what_every_system_has(name):
    """With a GNU triple, for one, a sine beside a cosine would become a call of `sincos`."""
    module = machine.new_module(built_for := target.find_target(name))
    floats = [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64]
    with module.function("all", "void", ["ptr"], linkage="") as builder:
        (memory,), results = builder.parameters, []
        for dtype in [*floats, dtypes.int64, dtypes.uint64]:
            x, y = (
                from_memory(builder.load(memory.word(at), memory_type(dtype)), dtype)
                for at in (0, 1)
            )
            results += [
                to_memory(cast(x, dtype, other), other) for other in [*floats, dtypes.uint64]
            ]
            for operation, primitive in PRIMITIVES.items():
                if dtype.kind in primitive.kinds and operation not in ("select", "cast"):
                    operands = [x, y] if operation in BINARY or primitive.symbol else [x]
                    results.append(operate(operation, operands, dtype))
        for at, result in enumerate(results):
            builder.store(result, memory.word(at))
    imports = imports_of(machine.object_code(module, built_for))
    assert {"sin", "cos", "pow"} <= imports <= set(C_FUNCTIONS)


BINARY = "rem", "min", "max", "larger", "pow"
LARGE_FRAME = """
define i64 @f(i64 %at) #0 {
  %frame = alloca [50000 x i64]
  %place = getelementptr i64, ptr %frame, i64 %at
  store volatile i64 7, ptr %place
  %result = load volatile i64, ptr %place
  ret i64 %result
}"""


def test_a_large_frame_is_touched_page_by_page():
    """Windows ends a process that skips the guard page of a thread's stack."""
    library, results = Library([compiled(LARGE_FRAME)], "f"), []
    run = function_at(library.address, WORD, WORD)
    (thread := threading.Thread(target=lambda: results.append(run(0)))).start()
    thread.join()
    assert results == [7]
    for architecture, step in (
        ("x86_64", r"subq\s\$4096, %rsp"),
        ("aarch64", r"sp, sp, #1, lsl #12"),
    ):
        module = machine.new_module(built_for := target.baseline(architecture))
        module.definitions.append(LARGE_FRAME)
        assert re.search(step, machine.assembly(module, built_for))


def test_a_call_to_a_distant_function_goes_through_a_stub():
    """As in a process that has held large models. A call's own offset has only 32 bits."""
    code = compiled("declare void @far()\ndefine void @f() #0 { call void @far() ret void }")
    image = Image([code], lambda name: 1 << 62)
    assert (1 << 62).to_bytes(8, "little") in bytes(image._memory)


def test_a_missing_function_is_named():
    code = compiled("declare void @absent()\ndefine void @f() #0 { call void @absent() ret void }")
    with pytest.raises(ArtifactError, match="there is no function absent"):
        Library([code], "f")
    with pytest.raises(ArtifactError, match="it lacks eight"):
        Library([compiled("define i32 @seven() #0 { ret i32 7 }")], "eight")
    with pytest.raises(ArtifactError, match="cannot be linked"):
        Library([code[:40]], "f")


def test_code_is_unloaded_with_its_library():
    library = Library([compiled("define i32 @seven() #0 { ret i32 7 }")], "seven")
    pages = weakref.ref(library._memory.obj)
    assert function_at(library.address, ctypes.c_int32)() == 7 and pages() is not None
    del library
    assert pages() is None
