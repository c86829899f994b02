"""What the runtime's tests share."""

import numpy as np
import onnx
import pytest

import kilnc
from tests.support.networks import encoder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The path of a compiled encoder."""
    path = tmp_path_factory.mktemp("artifact") / "model.kiln"
    kilnc.compile(encoder(layers=1, width=64)).save(path)
    return path


def output(model, feeds):
    return next(iter(model.run(feeds).values()))


def counting():
    """Adds 1 to `x`, `steps` times."""
    return onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        counting (int64 steps, float[n,8] x) => (float[n,8] y) {
          y = Loop(steps, , x) <body =
            step (int64 i, bool on, float[n,8] a) => (bool more, float[n,8] b) {
              more = Identity(on)  one = Constant<value_float=1.0>()  b = Add(a, one) }>
        }""")


def steps(count, rows=4):
    return {"steps": np.array(count), "x": np.zeros((rows, 8), np.float32)}


ENDLESS = steps(2**24, 4096)
