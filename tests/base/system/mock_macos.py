"""A mock of macOS's libSystem over Linux's C library, and a test of the runtime against it.

It changes the system of the whole process, so this runs in a process of its own.
"""

import ctypes
import mmap
import sys
import time
from collections import Counter

PAGE = 16 << 10
M1 = {
    "machdep.cpu.brand_string": b"Apple M1\0",
    "hw.memsize": ctypes.c_uint64(16 << 30),
    "hw.optional.arm.FEAT_DotProd": ctypes.c_int(1),
    "hw.optional.arm.FEAT_I8MM": ctypes.c_int(0),
    "hw.optional.arm.FEAT_BF16": ctypes.c_int(0),
    "hw.perflevel0.physicalcpu": ctypes.c_int(4),
    "hw.perflevel0.cpusperl2": ctypes.c_int(4),
    "hw.perflevel0.l1dcachesize": ctypes.c_int(128 << 10),
    "hw.perflevel0.l2cachesize": ctypes.c_int(12 << 20),
}
M4 = M1 | {f"hw.optional.arm.FEAT_{name}": ctypes.c_int(1) for name in ("I8MM", "BF16")}
ONLY_LINUX = "getauxval", "malloc_trim", "sched_setaffinity", "sincos", "sincosf", "syscall"


class LibSystem:
    def __init__(self, facts):
        self.facts, self.calls, self.executable = facts, Counter(), set()
        prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int)
        self.clock_gettime_nsec_np = prototype(self.clock)

    def __getattr__(self, name):
        if name in ONLY_LINUX:
            raise AttributeError(name)
        return getattr(ctypes.CDLL(None), name)

    def clock(self, number):
        self.calls[f"clock {number}"] += 1
        return time.monotonic_ns()

    def sysctlbyname(self, name, value, size, new, new_size):
        assert new is None and not new_size.value
        if (fact := self.facts.get(name.decode())) is None:
            return -1
        assert len(bytes(fact)) <= size[0]
        size[0] = len(bytes(fact))
        ctypes.memmove(value, bytes(fact), size[0])
        return 0

    def mprotect(self, address, size, access):
        assert address.value % PAGE == size.value % PAGE == 0
        assert access & 6 != 6, "no page may be writable and executable"
        if access & 4:
            self.executable.add((address.value, size.value))
        return ctypes.CDLL(None).mprotect(address, size, access)

    def sys_icache_invalidate(self, address, size):
        self.executable.remove((address.value, size.value))
        self.calls["flush"] += 1

    def malloc_zone_pressure_relief(self, zone, goal):
        self.calls["relief"] += 1


def main(path):
    from kilnc.base import system
    from kilnc.base.system.macos import MacOS

    class Mac(MacOS):
        def zero_pages(self, size, huge=False):
            pages = super().zero_pages(size + PAGE, huge)
            return pages[-pages.ctypes.data % PAGE :][:size]

    assert "kilnc.base.locks" not in sys.modules, "it is too late to replace the system"
    mmap.PAGESIZE, mac = PAGE, Mac()
    mac.libc = libc = LibSystem(M1)
    system.host = mac

    import onnx

    import kilnc
    from kilnc.runtime.native import thread_pool
    from tests.support.models import assert_close, reference
    from tests.support.networks import tokens

    model, feeds = kilnc.load(path), tokens(4, 100)
    assert (
        model.threads == thread_pool.available_processors() == min(4, len(mac.allowed_processors()))
    )
    proto = onnx.load(path.replace(".kiln", ".onnx"))
    for ours in model, kilnc.compile(proto, {"mask": (4, 100)}):
        assert_close(*ours.run(feeds).values(), *reference(proto, feeds))
    model.trim()
    assert all(libc.calls[x] for x in ("clock 8", "clock 9", "flush", "relief")), libc.calls
    assert not libc.executable, "code was not flushed from the caches"
    print("All is well.")


if __name__ == "__main__":
    main(sys.argv[1])
