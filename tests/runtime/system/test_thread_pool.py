"""The thread pool: how many workers it has, when they sleep, and what a fork does to it."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.runtime.system import thread_pool
from tests.runtime.conftest import output
from tests.support.models import Builder, normal
from tests.support.networks import encoder, tokens
from tests.support.processes import python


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
    """A spinning worker naps, so it often shows as sleeping. Only a blocked one stops switching."""
    code = """if True:
        import kilnc, numpy, os, pathlib, re, sys, time
        from kilnc.runtime.system import thread_pool
        thread_pool.available_processors = lambda: 3
        model = kilnc.load(sys.argv[1])
        feeds = dict.fromkeys(["input_ids", "mask"], numpy.ones((4, 100), numpy.int64))
        others = set(os.listdir("/proc/self/task"))
        model.run(feeds)
        workers = set(os.listdir("/proc/self/task")) - others
        assert len(workers) == 2, workers

        def status(worker):
            text = pathlib.Path(f"/proc/self/task/{worker}/status").read_text()
            return re.findall(r"(?:State|ctxt_switches):\\s+(\\w+)", text)

        def switches_once_blocked():
            for _ in range(200):
                before = list(map(status, workers))
                time.sleep(0.1)
                if before == list(map(status, workers)) and all(x[0] == "S" for x in before):
                    return before
            sys.exit("The workers keep spinning.")

        first = switches_once_blocked()
        model.run(feeds)
        print(all(old != new for old, new in zip(first, switches_once_blocked())))
    """
    assert python(code, saved) == "True"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(saved, monkeypatch):
    monkeypatch.setattr(thread_pool, "available_processors", lambda: 2)
    model, feeds = kilnc.load(saved), tokens(4, 100)
    expected = output(model, feeds)
    if (child := os.fork()) == 0:
        right = np.array_equal(output(model, feeds), expected)
        os._exit(0 if right and len(list(Path("/proc/self/task").iterdir())) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_children_forked_during_calls_loads_and_compiles_work(tmp_path):
    onnx.save(encoder(1), path := tmp_path / "m.onnx")
    code = """if True:
        import kilnc, numpy, os, signal, sys, threading
        from kilnc.runtime.system import thread_pool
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
    import kilnc, numpy, os, sys
    from kilnc.runtime.system import thread_pool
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
    model, before = kilnc.load(sys.argv[1]), len(os.listdir("/proc/self/task"))
    model.run({"x": numpy.ones(model.inputs[0].shape, "f")})
    print(len(os.listdir("/proc/self/task")) - before)
    """
    )
    assert least <= int(python(code, path)) <= most


def test_schedules_may_be_for_more_threads_than_the_machine_has():
    few, many = (kilnc.compile(product(512, 256, 64), threads=x) for x in (1, 200))
    assert few.variant["kernels"][0]["schedule"] != many.variant["kernels"][0]["schedule"]


@pytest.mark.skipif(thread_pool.available_processors() < 2, reason="needs two cores")
def test_pinned_workers_each_keep_to_one_processor(saved, monkeypatch):
    monkeypatch.setenv("KILNC_PIN_THREADS", "1")
    code = """if True:
        import kilnc, numpy, os, sys, time
        model, before = kilnc.load(sys.argv[1], 2), set(os.listdir("/proc/self/task"))
        model.run(dict.fromkeys(["input_ids", "mask"], numpy.ones((4, 100), numpy.int64)))
        (worker,) = map(int, set(os.listdir("/proc/self/task")) - before)
        while len(os.sched_getaffinity(worker)) > 1:
            time.sleep(0.01)
        print(os.sched_getaffinity(worker) < os.sched_getaffinity(0))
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
    text = Path(__file__).with_name(f"{name}.pml").read_text()
    (tmp_path / "model.pml").write_text(text.replace(old, new))
    command = "spin -DJOBS=1 -DEXTRA=0 -a model.pml && cc -w -O1 -DSAFETY -o pan pan.c && ./pan"
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert f"errors: {errors}" in result.stdout and "too small" not in result.stdout
