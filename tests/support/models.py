"""Building small models, and running them where a stray read cannot go unnoticed."""

import itertools
import mmap

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kilnc
from kilnc.base.system import host
from kilnc.base.system.interface import Access
from tests.support.oracle import reference

AWKWARD_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 23, 31, 32, 33, 48, 61, 64, 67, 97]


class Builder:
    """x = b.input("x", ("n", 3)); y = b.Relu(x); model = b.model(y)"""

    def __init__(self, opset=20):
        self.opset, self.inputs, self.nodes, self.weights = opset, [], [], []
        self.hidden = 0  # Nodes in subgraphs.
        self.graph_numbers = itertools.count()

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        sizes = [size if isinstance(size, str | None) else int(size) for size in shape]
        self.inputs.append(helper.make_tensor_value_info(name, code, sizes))
        return name

    def _name_of(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(np.float32(value) if type(value) is float else value)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, **attributes):
            name = name or f"{op_type}{len(self.nodes) + self.hidden}"
            results = [f"{name}.{number}" for number in range(outputs)]
            sources = list(map(self._name_of, inputs))
            self.nodes.append(helper.make_node(op_type, sources, results, name, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def subgraph(self, inputs, body):
        """`body` goes from the inputs' names to the outputs'. An input is a type and a rank."""
        start, number = len(self.nodes), next(self.graph_numbers)
        infos = [
            helper.make_tensor_value_info(
                f"in{number}.{at}", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None] * rank
            )
            for at, (dtype, rank) in enumerate(inputs)
        ]
        outputs = [
            onnx.ValueInfoProto(name=self.Identity(x)) for x in body(*(x.name for x in infos))
        ]
        nodes, self.nodes[start:] = self.nodes[start:], []
        self.hidden += len(nodes)
        return helper.make_graph(nodes, f"graph{number}", infos, outputs)

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*one) for one in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def normal(random, *shape):
    return np.asarray(random.standard_normal(shape, np.float32))


def pick(random, options):
    return options[random.integers(len(options))]


def fenced(array, at_end=True):
    """A copy with an unreadable page right after it, or right before."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = host.zero_pages(inner + 2 * page)
    for start in (0, inner + page):
        host.protect(memory.ctypes.data + start, page, Access.NONE)
    start = page + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(model, feeds):
    """The outputs as a list. Runs twice, so that leftovers in the arena would show."""
    first, second = (
        list(model.run({name: fenced(array, at_end) for name, array in feeds.items()}).values())
        for at_end in (True, False)
    )
    for one, other in zip(first, second, strict=True):
        assert one.tobytes() == other.tobytes()
    return first


def assert_close(actual, expected, tolerance=2e-5, least=1e-2):
    """Floats to within `tolerance` of the largest magnitude; everything else exactly."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=least)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_matches_reference(proto, *feed_sets, tolerance=2e-5, least=1e-2, **options):
    model = kilnc.compile(proto, **options)
    for feeds in feed_sets:
        for actual, expected in zip(run(model, feeds), reference(proto, feeds), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance, least)
    return model


def launches(model):
    """The operators of each kernel launch, views aside."""
    views = {"reshape", "transpose", "slice_axis", "expand", "literal"}
    kernels = model.variant["kernels"]
    steps = (step for step in model.variant["steps"] if step["kind"] == "launch")
    return [
        [op for op in kernels[step["kernel"]]["operators"] if op not in views] for step in steps
    ]


def any_bytes(random, dtype, *shape):
    """Half of them are extreme, which is where an instruction would saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends, between = random.choice([low, high], shape), random.integers(low, high + 1, shape)
    return np.where(random.random(shape) < 0.5, ends, between).astype(dtype)
