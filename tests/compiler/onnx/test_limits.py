"""Models that exceed the importer's limits, or that point outside their folder."""

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.compiler.onnx import limits
from tests.support.models import Builder
from tests.support.systems import link


def functions(levels, calls):
    def body(level):
        callee = f"own.f{level - 1}" if level else "Neg"
        steps = " ".join(f"x{at + 1} = {callee}(x{at})" for at in range(calls))
        return f'<domain: "own", {opsets}> f{level} (x0) => (x{calls}) {{ {steps} }}'

    opsets = 'opset_import: ["": 20, "own": 1]'
    head = f"<ir_version: 10, {opsets}>"
    graph = f"g (float[1] x) => (float[1] y) {{ y = own.f{levels - 1}(x) }}"
    return onnx.parser.parse_model("\n".join([head, graph, *map(body, range(levels))]))


def one_node(make):
    b = Builder()
    return b.model(make(b))


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (functions(12, 10), f"more than {limits.MAX_NODES:,} nodes"),
        (functions(30, 1), f"more than {limits.MAX_NESTING} deep"),
        (one_node(lambda b: b.ConstantOfShape([1 << 20, 1 << 20])), "limit of 64 GiB"),
        (one_node(lambda b: b.Neg(b.input("x", ("n", 1 << 40)))), "limit of 64 GiB"),
        (one_node(lambda b: b.Neg(b.input("x", [1] * 70))), "70 axes"),
    ],
)
def test_limits(proto, message):
    with pytest.raises(kilnc.ModelError, match=message):
        kilnc.compile(proto)


@pytest.mark.parametrize("backends", [["native"], ["onnxruntime"]])
@pytest.mark.parametrize("location", ["../secret", "{outside}", "link", "a/../../secret"])
def test_external_weights_cannot_lie_outside_the_models_folder(location, backends, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(4))
    (tmp_path / "model/a").mkdir(parents=True)
    if location == "link":
        link(tmp_path / "model/link", secret)
    for is_attribute in False, True:
        b = Builder()
        tensor = onnx.numpy_helper.from_array(np.float32([1]), "w")
        onnx.external_data_helper.set_external_data(tensor, location.format(outside=secret))
        tensor.ClearField("raw_data")
        b.weights += [] if is_attribute else [tensor]
        proto = b.model(
            b.Add(b.input("x", (1,)), b.Constant(value=tensor) if is_attribute else "w")
        )
        (tmp_path / "model/m.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(kilnc.KilnError, match="outside the model's folder"):
            kilnc.compile(tmp_path / "model/m.onnx", backends=backends)
