"""Writing narrow weights in the operators that ONNX Runtime runs fastest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import onnx
import xxhash

from kilnc.base import dims
from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError, ModelError, unknown
from kilnc.base.progress import Progress
from kilnc.compiler.onnx.protos import attributes_of
from kilnc.compiler.onnx.table import MICROSOFT
from kilnc.compression.data.layerwise import LayerwiseRunner
from kilnc.compression.data.samples import Samples
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.moments import Moments
from kilnc.compression.graph.network import Network
from kilnc.compression.narrow.methods import has_blocks
from kilnc.compression.narrow.rounding import Blocks, Compensation, round_rows
from kilnc.compression.storage.plans import WeightFormat

# A tied table is also read row by row, where errors that cancel in its product do not.
_DAMPING = {False: 0.1, True: 0.3}


def narrow_model(
    network: Network, plan: Mapping[str, WeightFormat], samples: Samples | None, progress: Progress
) -> onnx.ModelProto:
    builder, stored = ModelBuilder(network), dict[str, list[str]]()
    groups = _tied_layers(network, plan)
    for number, (group, compensation) in enumerate(
        _with_compensation(network, groups, plan, samples)
    ):
        progress("Narrowing", number, len(groups))
        layer, format = network.layers[group[0]], plan[group[0]]
        rows = layer.by_output(network.finite_weights(layer))
        if format.type == "float16":
            names = [_widened(builder, layer.weights, _in_float16(rows, layer.weights))]
        else:
            names = _store(builder, layer.weights, round_rows(rows, format, compensation), format)
        stored |= dict.fromkeys(group, names)
    for name, node in network.nodes.items():
        if name not in plan:
            builder.nodes.append(node)
        elif plan[name].type == "float16":
            _write_float(builder, name, stored[name][0])
        else:
            (_write_product if network.layers[name].activation else _write_gather)(
                builder, name, stored[name], plan[name]
            )
    model = builder.model()
    domains = {node.domain for node in model.graph.node} - {x.domain for x in model.opset_import}
    model.opset_import.extend(onnx.helper.make_opsetid(x, 1) for x in domains & {MICROSOFT})
    return model


def _tied_layers(network: Network, plan: Mapping[str, WeightFormat]) -> list[list[str]]:
    """Layers with equal weights and formats, in the model's order. Each group is stored once."""
    for name, format in plan.items():
        if name not in network.layers:
            raise ConfigurationError(unknown("layer", name, network.layers))
        if format.type != "float16" and not has_blocks(network, name):
            raise ConfigurationError(
                f"The node {name!r} can have float16 weights, but not {format.type}."
            )
    groups: dict[Any, list[str]] = {}
    for name, layer in network.layers.items():
        if name in plan:
            rows = np.ascontiguousarray(layer.by_output(network.value(layer.weights)))
            key = rows.shape, xxhash.xxh3_128_digest(rows.data), plan[name].model_dump_json()
            groups.setdefault(key, []).append(name)
    return list(groups.values())


def _with_compensation(
    network: Network,
    groups: list[list[str]],
    plan: Mapping[str, WeightFormat],
    samples: Samples | None,
) -> Iterator[tuple[list[str], Compensation | None]]:
    """Each group, with what its input calls for if its rounding is compensated."""
    products = {}
    for group in groups:
        product = next((name for name in group if network.layers[name].activation), None)
        if product and samples and plan[product].rounding == "gptq":
            products[network.nodes[product].output[0]] = network.layers[product].activation, group
        else:
            yield group, None
    if not (products and samples):
        return
    runner = LayerwiseRunner(network.source, samples, network.threads)

    def input_of(result: str) -> tuple[str, float]:
        tensor, group = products[result]
        return tensor, _DAMPING[any(not network.layers[name].activation for name in group)]

    # Projections of one tensor come in a row.
    for (tensor, damping), run in groupby(sorted(products, key=runner.order.__getitem__), input_of):
        results, moments = (
            list(run),
            Moments(tensor, dims.typical(network.tensors[tensor].shape[-1])),
        )
        for values in runner.before(results[0], tensor):
            moments.add(values.reshape(-1, values.shape[-1]))
        compensation = Compensation.of(moments, damping)
        yield from ((products[result][1], compensation) for result in results)


def _in_float16(rows: Array, name: str) -> Array:
    if (largest := np.abs(rows).max()) > np.finfo(np.float16).max:
        problem = f"The weights {name!r} reach {largest:.3g}, which is too large for float16."
        raise ModelError(f"{problem} Have a strategy skip them.")
    return rows.astype(np.float16)


def _widened(builder: ModelBuilder, stem: str, values: Array) -> str:
    """Runtimes fold the cast, or fuse it."""
    name = builder.constant(f"{stem}.float16", values)
    return builder.compute("Cast", [name], f"{stem}.float32", to=onnx.TensorProto.FLOAT)


def _store(builder: ModelBuilder, stem: str, blocks: Blocks, format: WeightFormat) -> list[str]:
    """The names of the codes, the scales and any zero points."""

    def packed(codes: Array) -> Array:
        if format.bits == 8:
            return codes
        even = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
        pairs: Array = even[..., ::2] | even[..., 1::2] << 4
        return pairs

    names = [builder.constant(f"{stem}.codes", packed(blocks.codes))]
    # Behind a cast, ONNX Runtime gives zeros for them unless its optimizer is on.
    names.append(builder.constant(f"{stem}.scales", blocks.scales))
    return (
        names
        if format.symmetric
        else [*names, builder.constant(f"{stem}.zeros", packed(blocks.zeros))]
    )


def _write_float(builder: ModelBuilder, name: str, rows: str) -> None:
    layer, node = builder.network.layers[name], onnx.NodeProto()
    if layer.output_axis:
        rows = builder.compute("Transpose", [rows], f"{layer.weights}.turned")
    elif len(layer.weight_shape) > 2:
        shape = builder.constant(f"{layer.weights}.shape", layer.weight_shape)
        rows = builder.compute("Reshape", [rows, shape], f"{layer.weights}.shaped")
    node.CopyFrom(builder.network.nodes[name])
    node.input[bool(layer.activation)] = rows
    builder.nodes.append(node)


def _write_product(
    builder: ModelBuilder, name: str, stored: list[str], format: WeightFormat
) -> None:
    layer, node = builder.network.layers[name], builder.network.nodes[name]
    options = {"bits": format.bits, "block_size": format.block_size, "domain": MICROSOFT}
    options |= {"K": layer.input_channels, "N": layer.output_channels}
    result = builder.compute(
        "MatMulNBits",
        [layer.activation, *stored],
        name,
        accuracy_level=format.accuracy_level,
        **options,
    )

    def times(tensor: str, factor: str) -> str:
        if (value := attributes_of(node).get(factor, 1)) == 1:
            return tensor
        return builder.compute("Mul", [tensor, builder.constant(factor, np.float32(value))], name)

    result = times(result, "alpha")
    if bias := next(iter(node.input[2:]), ""):
        builder.add_node("Add", [result, times(bias, "beta")], *node.output)
    else:
        builder.nodes[-1].output[0] = node.output[0]


def _write_gather(
    builder: ModelBuilder, name: str, stored: list[str], format: WeightFormat
) -> None:
    (codes, *rest), node = stored, builder.network.nodes[name]
    count, width = builder.network.layers[name].weight_shape
    table = builder.compute(
        "Reshape", [codes, builder.constant(f"{codes}.shape", [count, -1])], codes
    )
    options = {"bits": format.bits, "block_size": format.block_size, "domain": MICROSOFT}
    rows = builder.compute("GatherBlockQuantized", [table, node.input[1], *rest], name, **options)
    if width % format.block_size:
        bounds = (builder.constant(f"{name}.bound", [x]) for x in (0, width, -1))
        builder.add_node("Slice", [rows, *bounds], *node.output)
    else:
        builder.nodes[-1].output[0] = node.output[0]
