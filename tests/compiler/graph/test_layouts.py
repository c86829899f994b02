import pytest

from kilnc.compiler.graph.layouts import choose_layouts
from tests.support.graphs import convolve, graph_of, op, pad, show, tensor, weight


def laid_out(y):
    graph, layouts = choose_layouts(graph_of(y))
    return graph.outputs["y0"], layouts


def test_convolutions_keep_channels_innermost():
    first = op.relu(convolve(tensor("x", 1, 8, 9, 9), weight("v", 8, 8, 3, 3)))
    y, layouts = laid_out(convolve(first, weight("w", 8, 8, 3, 3)))
    assert show(y) == "copy(convolve(relu(convolve(copy(x), v)), w))"
    assert layouts.order(y.inputs[0]) == (0, 2, 3, 1)
    assert layouts.order(y) == (0, 1, 2, 3), "an output is row-major"


def test_a_padded_operand_is_a_view_of_the_result():
    y, layouts = laid_out(op.exp(pad(op.relu(tensor("x", 1, 2, 5, 5)))))
    (padded,) = y.inputs
    assert layouts.assembled == {padded}
    assert layouts.views == {padded.inputs[0]: (padded, (0, 0, 1, 1))}


def test_only_computed_operands_of_a_concatenation_need_no_copy():
    x = tensor("x", 40, 40)
    y, layouts = laid_out(op.concat(op.relu(x), x, axis=0))
    assert show(y) == "concat(relu(x), copy(x))"
    assert [layouts.views[part][1] for part in y.inputs] == [(0, 0), (40, 0)]


@pytest.mark.parametrize(("length", "pitch"), [(1024, 1040), (1000, 1000)])
def test_rows_that_would_conflict_in_the_cache_are_padded(length, pitch):
    y, layouts = laid_out(op.exp(op.relu(tensor("x", 4, length))))
    assert layouts.layout(y.inputs[0]).extents == (4, pitch)
