"""Valid models with something changed. Each must run, or give a `KilnError`.

python -m tests.fuzz.mutations FIRST_SEED COUNT
"""

import sys
import traceback
import warnings
from collections import Counter
from contextlib import closing
from functools import cache

import numpy as np
import onnx

import kilnc
from kilnc.base.system import host
from kilnc.compiler.onnx.table import TABLE
from kilnc.measure.feeds import made_up_feeds
from kilnc.measure.workers import Worker, WorkerFailure
from tests.support import networks
from tests.support.models import Builder, pick
from tests.support.networks import weight

_SECONDS, _BYTES = 30, 4 << 30
_NUMBERS = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 5, 17, 1000, 2**20, 2**31, 2**40, 2**63 - 1]
_FLOATS = [0, -1, 0.5, 3, 1e-30, 1e30, np.inf, np.nan]


def _indexing():
    b = Builder()
    x, at = b.input("x", ("n", 6, 4)), b.input("at", (2,), np.int64)
    left, right = b.Split(b.Pad(x, [0, 1, 0, 0, 1, 0], mode="edge"), [3, 5], axis=1, outputs=2)
    tiled = b.Tile(b.Slice(right, [4], [0], [1], [-2]), [1, 2, 1])
    joined = b.Concat(tiled, b.Gather(left, at, axis=1), axis=1)
    values, places = b.TopK(b.CumSum(joined, 1), [2], outputs=2)
    filled = b.Expand(b.Cast(b.Range(0, 2, 1), to=1), b.Shape(values))
    return b.model(b.Where(b.Less(values, filled), values, filled), b.NonZero(places))


def _images():
    b = Builder()
    x = b.Resize(b.input("x", (1, 4, 5, 5)), None, np.float32([1, 1, 2, 2]), mode="linear")
    x = b.ConvTranspose(x, weight(4, 4, 3, 3), strides=[2, 2], pads=[1] * 4)
    x = b.AveragePool(b.InstanceNormalization(x, weight(4), weight(4)), kernel_shape=[2, 2])
    return b.model(b.ArgMax(b.DepthToSpace(x, blocksize=2), axis=2))


def _integers():
    b = Builder()
    x = b.QuantizeLinear(b.input("x", ("n", 16)), 0.1, np.uint8(128))
    weights = b.DequantizeLinear(np.ones((16, 8), np.int8), weight(8), np.zeros(8, np.int8))
    y = b.MatMul(b.DequantizeLinear(x, 0.1, np.uint8(128)), weights)
    return b.model(b.OneHot(b.ArgMin(y, axis=1), 8, np.float32([0, 1])), b.ReduceSum(y, [0]))


def _loops():
    b = Builder()
    states = b.GRU(b.input("x", ("n", 1, 3)), weight(1, 12, 3), weight(1, 12, 4), hidden_size=4)
    kinds = [(np.int64, 0), (bool, 0), (np.float32, 4)]
    body = b.subgraph(kinds, lambda _, goes_on, state: [goes_on, b.Tanh(state)])
    return b.model(b.Einsum(b.Loop(3, np.True_, states, body=body), equation="abcd->da"))


@cache
def _originals():
    networks.reseed()
    small = networks.encoder(1, width=8, heads=2), networks.residual_network(size=8)
    return [*small, _indexing(), _images(), _integers(), _loops()]


def _change_field(message, random):
    """One number or name somewhere in it."""
    field, value = pick(random, message.ListFields())
    is_list = hasattr(value, "__len__") and not isinstance(value, str | bytes)
    at = int(random.integers(len(value))) if is_list else None
    old = value[at] if is_list else value
    if is_list and random.random() < 0.25:
        return value.pop(at) if random.random() < 0.5 else value.append(old)
    if field.message_type:
        return _change_field(old, random)
    if isinstance(old, str | bytes):
        new = pick(random, [old[:0], old[:-1], old + old, old[::-1]])
    else:
        new = pick(random, _FLOATS if isinstance(old, float) else [*_NUMBERS, old + 1, old - 1])
    return value.__setitem__(at, new) if is_list else setattr(message, field.name, new)


def _change_constant(graph, random):
    tensor = pick(random, [one for one in graph.initializer if np.prod(one.dims) < 9])
    array = onnx.numpy_helper.to_array(tensor).copy()
    new = pick(random, _FLOATS if array.dtype.kind == "f" else _NUMBERS)
    array.flat[random.integers(array.size)] = np.array(new).astype(array.dtype)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _change(proto, random):
    graph, node = proto.graph, pick(random, proto.graph.node)
    match random.integers(9):
        case 0:
            node.domain, _, node.op_type = pick(random, sorted(TABLE)).rpartition(".")
        case 1:
            node.input[random.integers(len(node.input))] = pick(random, graph.node).output[0]
        case 2 | 3:
            _change_field(pick(random, [x for one in graph.node for x in one.attribute]), random)
        case 4 | 5:
            _change_constant(graph, random)
        case 6:
            _change_field(
                pick(random, [*graph.input, node, pick(random, graph.initializer)]), random
            )
        case 7:
            pick(random, graph.initializer).data_type = random.integers(27)
        case _:
            _change_field(proto, random)


def mutant(seed):
    random, proto = np.random.default_rng(seed), onnx.ModelProto()
    proto.CopyFrom(_originals()[seed % len(_originals())])
    content = original = proto.SerializeToString()
    if random.random() < 0.15:
        content = bytearray(content)
        for at in random.integers(min(len(content), 3000), size=random.integers(1, 4)):
            content[at] = random.integers(256)
    while content == original or random.random() < 0.2 * isinstance(content, bytes):
        try:
            _change(proto, random)
        except (
            IndexError,
            TypeError,
            ValueError,
        ):  # There was no such part, or it is out of range.
            continue
        content = proto.SerializeToString()
    return bytes(content)


def attempt(seed):
    if host.name == "linux":  # The others have no such limit, or do not enforce it.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
    warnings.simplefilter("ignore")
    try:
        model = kilnc.compile(mutant(seed), backends=["native"], threads=1)
        model.run(made_up_feeds(model, {}))
    except Exception as error:
        if isinstance(error, kilnc.InternalError) or not isinstance(error, kilnc.KilnError):
            return "".join(traceback.format_exception(error.__cause__ or error, limit=-4))
        return "refused"
    return "ran"


def outcomes(seeds):
    with closing(Worker({})) as worker:
        for seed in seeds:
            try:
                yield seed, worker.call(_SECONDS, attempt, seed)
            except WorkerFailure as failure:
                yield seed, f"{failure.status}: {failure.detail}"


if __name__ == "__main__":
    from tests.fuzz.mutations import outcomes

    first, count = map(int, sys.argv[1:])
    tally = Counter()
    for seed, outcome in outcomes(range(first, first + count)):
        tally[outcome if outcome in ("ran", "refused") else "failed"] += 1
        if outcome not in ("ran", "refused"):
            print(f"Seed {seed}: {outcome}", flush=True)
    print(dict(tally))
    sys.exit(tally["failed"] > 0)
