"""Saving, editing and applying plans."""

import copy
import json

import numpy as np
import onnx
import pytest

import kilnc
from tests.compression.helpers import RESNET, assert_equals_zeroed, pruner_config
from tests.support.networks import images, residual_network

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model's outputs")


def test_a_saved_plan_gives_the_same_model_and_can_be_edited(compressed, tmp_path):
    compressed.save_plan(path := tmp_path / "plan.json")
    assert kilnc.compress(RESNET, plan=path).model == compressed.model
    plan = json.loads(path.read_text("utf-8"))
    del plan["quantizer"]["nodes"]["head"]
    plan["quantizer"]["nodes"]["stem"]["tensors"]["image"]["scale"] = 0.125
    graph = kilnc.compress(RESNET, plan=plan).model.graph
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    assert stored["image.scale"] == 0.125 and stored[graph.node[-1].input[1]].dtype == np.float32


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan, nodes: plan.update(format=99), "Upgrade kilnc"),
        (lambda plan, nodes: nodes.update(haed={}), "Did you mean 'head'"),
        (lambda plan, nodes: nodes["stem"]["tensors"]["image"].update(scale=0), "image.scale"),
        (lambda plan, nodes: nodes["stem"]["tensors"]["image"].update(zero_point=256), "0 to 255"),
        (lambda plan, nodes: nodes["stem"]["tensors"]["image"].update(scael=1), "mean 'scale'"),
        (lambda plan, nodes: nodes["stem"].update(smoothing=[1, 2]), "2 numbers, for 3 channels"),
    ],
)
def test_a_wrongly_edited_plan_is_refused(compressed, edit, message):
    plan = copy.deepcopy(compressed.plan)
    edit(plan, plan["quantizer"]["nodes"])
    with pytest.raises(kilnc.ConfigurationError, match=message):
        kilnc.compress(RESNET, plan=plan)


def test_a_plan_is_refused_for_other_weights(compressed):
    other = copy.deepcopy(RESNET)
    other.graph.initializer[0].raw_data = bytes(len(other.graph.initializer[0].raw_data))
    with pytest.raises(kilnc.ConfigurationError, match="for another model"):
        kilnc.compress(other, plan=compressed.plan)


def test_a_plan_prunes_and_quantizes_again_and_can_be_edited(tmp_path):
    proto, data = residual_network(), images(20)
    result = kilnc.compress(proto, data, pruner_config(0.5))
    assert [row["stage"] for row in result.report["stages"]] == ["pruned", "quantized"]
    result.save_plan(tmp_path / "plan.json")
    assert kilnc.compress(proto, data, plan=tmp_path / "plan.json").model == result.model
    plan = json.loads((tmp_path / "plan.json").read_text("utf-8"))
    del plan["quantizer"]
    plan["pruner"]["groups"]["narrow"]["kept"] = [0, 7]
    with pytest.warns(kilnc.KilnWarning, match="not refitted"):
        assert_equals_zeroed(proto, kilnc.compress(proto, plan=plan), images(2))
    plan["pruner"]["groups"]["narrow"]["kept"] = [0, 8]
    with pytest.raises(kilnc.ConfigurationError, match="from 0 to 7"):
        kilnc.compress(proto, plan=plan)
