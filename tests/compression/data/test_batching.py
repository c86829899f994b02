"""Rebatching."""

import onnx

from kilnc.compiler.onnx import read_source
from kilnc.compression.data.batching import unpadded
from kilnc.compression.data.reader import read_samples
from kilnc.compression.data.signature import Signature
from kilnc.compression.graph.network import Network
from tests.support.networks import encoder, reseed, tokens


def test_padding_is_taken_off_only_where_that_changes_no_answer():
    def lengths(proto):
        samples = unpadded(
            read_samples([data], Signature.of_source(read_source(proto))),
            Network(read_source(proto), 1),
        )
        return [batch.feeds["input_ids"].shape[1] for batch in samples]

    reseed()
    data, proto = tokens(9, 20), encoder(1)
    assert lengths(proto) == data["mask"].sum(1).tolist()
    proto.graph.node.append(
        onnx.helper.make_node("ReduceMean", [proto.graph.output[0].name], ["mean"], axes=[1])
    )
    proto.graph.output[0].name = "mean"
    assert lengths(proto) == [20]
