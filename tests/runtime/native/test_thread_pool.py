"""The thread pool: how many workers it has, when they sleep, and what a fork does to it."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import kilnc
from kilnc.base.system import host
from kilnc.runtime.native import thread_pool
from tests.runtime.conftest import output
from tests.support.models import Builder, normal
from tests.support.networks import encoder, tokens
from tests.support.processes import python
from tests.support.systems import needs_fork


def test_the_thread_count_comes_from_the_argument_the_environment_or_the_machine(
    saved, monkeypatch
):
    monkeypatch.setattr(thread_pool, "available_processors", lambda: 4)
    assert [kilnc.load(saved, threads).threads for threads in (None, 3, 99)] == [4, 3, 4]
    monkeypatch.setenv("KILNC_NUM_THREADS", " 2 ")
    assert [kilnc.load(saved, threads).threads for threads in (None, 3)] == [2, 3]
    monkeypatch.setenv("KILNC_NUM_THREADS", "many")
    with pytest.raises(kilnc.KilnError, match=r"KILNC_NUM_THREADS.*'many'"):
        kilnc.load(saved)


def test_idle_workers_block_and_wake_for_the_next_call(saved):
    code = """if True:
        import kilnc, numpy, psutil, sys, time
        from kilnc.runtime.native import thread_pool
        thread_pool.available_processors = lambda: 3
        model = kilnc.load(sys.argv[1])
        feeds = dict.fromkeys(["input_ids", "mask"], numpy.ones((4, 100), numpy.int64))
        process = psutil.Process()
        others = {thread.id for thread in process.threads()}
        model.run(feeds)

        def seconds():
            return {at: sum(times) for at, *times in process.threads() if at not in others}

        def switches():  # Linux counts them by thread. A worker that polls would add some.
            is_linux = sys.platform == "linux"
            return is_linux and [psutil.Process(at).num_ctx_switches() for at in seconds()]

        def seconds_once_blocked():
            for _ in range(100):
                before = seconds(), switches()
                time.sleep(0.5)
                if before == (seconds(), switches()):
                    return before[0]
            sys.exit("The workers keep spinning.")

        first = seconds_once_blocked()
        while any(now == first[worker] for worker, now in seconds().items()):
            model.run(feeds)
        print(len(first), seconds_once_blocked().keys() == first.keys())
    """
    assert python(code, saved) == "2 True"


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(saved, monkeypatch):
    monkeypatch.setattr(thread_pool, "available_processors", lambda: 2)
    model, feeds = kilnc.load(saved), tokens(4, 100)
    expected = output(model, feeds)
    if (child := os.fork()) == 0:
        right = np.array_equal(output(model, feeds), expected)
        os._exit(0 if right and psutil.Process().num_threads() == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


@needs_fork
def test_children_forked_during_calls_loads_and_compiles_work(tmp_path):
    onnx.save(encoder(1), path := tmp_path / "m.onnx")
    code = """if True:
        import kilnc, numpy, os, signal, sys, threading
        from kilnc.runtime.native import thread_pool
        thread_pool.available_processors = lambda: 3
        shapes = {"mask": (4, 100)}
        (model := kilnc.compile(sys.argv[1], shapes)).save(sys.argv[2])
        feeds = dict.fromkeys(["input_ids", "mask"], numpy.ones((4, 100), numpy.int64))
        answer = lambda model: next(iter(model.run(feeds).values())).tobytes()
        expected, stop = answer(model), threading.Event()
        makers = [lambda: model, lambda: kilnc.load(sys.argv[2])]
        makers.append(lambda: kilnc.compile(sys.argv[1], shapes))
        def work(make):
            while not stop.wait(0.1 * (make is makers[2])):
                assert answer(make()) == expected
        threads = [threading.Thread(target=work, args=[make]) for make in makers]
        [thread.start() for thread in threads]
        statuses = []
        for number in range(12):
            if not os.fork():
                signal.alarm(60)
                os._exit(any(answer(make()) != expected for make in makers[: 2 + (number < 2)]))
            statuses.append(os.wait()[1])
        stop.set()
        print(*set(statuses))
    """
    assert python(code, path, tmp_path / "m") == "0"


MANY_THREADS = """if True:
    import kilnc, numpy, psutil, sys
    from kilnc.runtime.native import thread_pool
    thread_pool.available_processors = lambda: 64
"""


def product(rows, depth, columns):
    b, random = Builder(), np.random.default_rng(0)
    return b.model(b.MatMul(b.input("x", (rows, depth)), normal(random, depth, columns)))


@pytest.mark.parametrize("planned", [1, 2, 100])
def test_one_file_gives_the_same_bits_on_any_number_of_threads(planned, tmp_path):
    model = kilnc.compile(encoder(1), threads=planned)
    assert model.threads == thread_pool.thread_count(planned)
    model.save(path := tmp_path / "m.kiln")
    code = (
        MANY_THREADS
        + """
    from concurrent.futures import ThreadPoolExecutor
    ids = numpy.arange(900).reshape(3, 300) % 50
    def answer(threads):
        model = kilnc.load(sys.argv[1], threads)
        calls = [{"input_ids": x, "mask": x * 0 + 1} for x in (ids, ids[:1, :77], ids[:1, :1])]
        return b"".join(x.tobytes() for feeds in calls for x in model.run(feeds).values())
    counts = [1, 2, 3, 7, 16, 64]
    print(len({*map(answer, counts), *ThreadPoolExecutor(4).map(answer, counts)}))
    """
    )
    assert python(code, path) == "1"


@pytest.mark.parametrize(
    ("shape", "least", "most"),
    [((1, 1536, 576), 8, 63), ((64, 1536, 576), 63, 63), ((32, 32, 48), 1, 16)],
)
def test_a_kernel_starts_the_workers_that_it_can_use(shape, least, most, tmp_path):
    kilnc.compile(product(*shape), threads=2).save(path := tmp_path / "m.kiln")
    code = (
        MANY_THREADS
        + """
    model, before = kilnc.load(sys.argv[1]), psutil.Process().num_threads()
    model.run({"x": numpy.ones(model.inputs[0].shape, "f")})
    print(psutil.Process().num_threads() - before)
    """
    )
    assert least <= int(python(code, path)) <= most


def test_schedules_may_be_for_more_threads_than_the_machine_has():
    few, many = (kilnc.compile(product(512, 256, 64), threads=x) for x in (1, 200))
    assert few.variant["kernels"][0]["schedule"] != many.variant["kernels"][0]["schedule"]


def test_every_core_is_pinned_to_before_any_is_shared():
    assert thread_pool.pinning_order([[0, 4], [2], [1, 5]]) == [0, 2, 1, 4, 5]


@pytest.mark.skipif(host.name == "darwin", reason="macOS pins no threads")
@pytest.mark.skipif(thread_pool.available_processors() < 2, reason="needs two cores")
def test_pinned_workers_each_keep_to_one_processor(saved, monkeypatch):
    monkeypatch.setenv("KILNC_PIN_THREADS", "1")
    code = """if True:
        import ctypes, kilnc, numpy, os, psutil, sys, time
        def allowed(thread):
            if sys.platform == "linux":
                return len(os.sched_getaffinity(thread))
            kernel, affinity = ctypes.windll.kernel32, (ctypes.c_uint64 * 2)()
            assert kernel.GetThreadGroupAffinity(kernel.OpenThread(0x40, False, thread), affinity)
            return affinity[0].bit_count()
        threads = lambda: {thread.id for thread in psutil.Process().threads()}
        model, before = kilnc.load(sys.argv[1], 2), threads()
        model.run(dict.fromkeys(["input_ids", "mask"], numpy.ones((4, 100), numpy.int64)))
        (worker,) = threads() - before
        while allowed(worker) > 1:
            time.sleep(0.01)
        print(all(allowed(thread) > 1 for thread in before))
    """
    assert python(code, saved) == "True"


@pytest.mark.skipif(not (shutil.which("spin") and shutil.which("cc")), reason="needs Spin")
@pytest.mark.parametrize(
    ("name", "old", "new", "errors"),
    [
        ("jobs", "", "", 0),
        ("jobs", "BASE(range[at].team) < number &&", "BASE(range[at].team) <= number &&", 1),
        ("workers", "", "", 0),
        ("workers", ":: work[2 * me + slot]", ":: false", 1),
    ],
)
def test_the_protocol_passes_the_model_checker_and_a_broken_one_fails(
    name, old, new, errors, tmp_path
):
    text = Path(__file__).with_name(f"{name}.pml").read_text("utf-8")
    (tmp_path / "model.pml").write_text(text.replace(old, new))
    command = "spin -DJOBS=1 -DEXTRA=0 -a model.pml && cc -w -O1 -DSAFETY -o pan pan.c && ./pan"
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert f"errors: {errors}" in result.stdout and "too small" not in result.stdout
