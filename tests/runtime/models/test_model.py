"""Calling a native model repeatedly and concurrently."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kilnc
from kilnc.runtime.native import thread_pool
from tests.runtime.conftest import output
from tests.support.networks import tokens


def test_outputs_outlive_later_calls_and_the_model(saved):
    model, feeds = kilnc.load(saved), tokens(2, 9)
    first = output(model, feeds)
    copy = first.copy()
    other = feeds | {"input_ids": (feeds["input_ids"] + 1) % 50}
    assert not np.array_equal(output(model, other), copy)
    del model
    np.testing.assert_array_equal(first, copy)


def test_results_do_not_depend_on_threads_or_on_other_callers(saved, monkeypatch):
    monkeypatch.setattr(thread_pool, "available_processors", lambda: 7)  # Even with fewer cores.
    feeds = [tokens(batch, length) for batch in (1, 4) for length in (3, 50, 129)]
    alone = kilnc.load(saved, threads=1)
    expected = [output(alone, one) for one in feeds]
    models = [kilnc.load(saved, threads=threads) for threads in (2, 3, 7)]

    def check(number):
        return np.array_equal(output(models[number % 3], feeds[number % 5]), expected[number % 5])

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(check, range(600)))
