"""Tuning records decide graph choices."""

import json

import kilnc
from kilnc.compiler.job import Job
from kilnc.compiler.records import Winners, kernel_key
from kilnc.measure.feeds import made_up_feeds
from tests.support.models import Builder, assert_matches_reference, launches
from tests.support.networks import encoder, weight


def test_a_record_decides_a_convolutions_algorithm():
    b = Builder()
    proto = b.model(b.Relu(b.Conv(b.input("x", (1, 32, 9, 9)), weight(32, 32, 3, 3), name="conv")))
    name, choice = next(iter(Job.of(proto).run().choices.by_name.items()))
    assert choice.nodes == {"conv"} and len(choice.options) > 2
    for option in choice.options:
        winners, feeds = Winners({kernel_key(name): json.dumps(option)}), {"x": weight(1, 32, 9, 9)}
        model = assert_matches_reference(proto, feeds, tolerance=1e-4, records=winners)
        assert (["winograd_image"] in launches(model)) == (option in (2, 4))
        assert (["line_image"] in launches(model)) == (option == "lines")


def test_a_record_keeps_products_apart_from_what_follows_them():
    proto = encoder(1)
    choices, fused = Job.of(proto).run().choices.by_name, kilnc.compile(proto)
    assert {choice.chosen for choice in choices.values()} == {"fused", "merged"}
    feeds, winners = made_up_feeds(fused, {}), {kernel_key(name): '"apart"' for name in choices}
    apart = assert_matches_reference(proto, feeds, tolerance=1e-4, records=Winners(winners))
    assert any("matmul" in one and "attend" in one for one in launches(fused))
    assert ["add", "gelu"] in launches(apart) and ["mul", "add", "attend"] in launches(apart)
