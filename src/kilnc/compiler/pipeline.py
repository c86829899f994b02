"""The pipeline: the passes from an imported graph to an artifact, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from kilnc.base import dims, dtypes
from kilnc.base.progress import Progress
from kilnc.base.target import Target
from kilnc.base.version import __version__
from kilnc.compiler.codegen import machine
from kilnc.compiler.codegen.driver import emit_driver
from kilnc.compiler.codegen.gpu.driver import encode_driver
from kilnc.compiler.graph import Graph, Node
from kilnc.compiler.graph.bufferize.calls import outline
from kilnc.compiler.graph.bufferize.constants import (
    ConstantEvaluator,
    pack_weights,
    place_weights,
    plan_weights,
)
from kilnc.compiler.graph.bufferize.program import Program, build_program
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.fusion.outlining import KernelCall, KernelLibrary
from kilnc.compiler.graph.padding.packing import pack_tokens
from kilnc.compiler.graph.quantize import propagation
from kilnc.compiler.graph.quantize.block_products import block_product_rule
from kilnc.compiler.graph.quantize.integer_products import integer_product_rule
from kilnc.compiler.graph.regions import bottom_up
from kilnc.compiler.graph.rewriter import Rule, rewrite
from kilnc.compiler.graph.rewrites import (
    algebra,
    group_normalization,
    idioms,
    narrow_weights,
    planes,
)
from kilnc.compiler.graph.rewrites.attention import recognize_attention
from kilnc.compiler.graph.rewrites.convolution import drop_idle_taps, gate_weights_rule
from kilnc.compiler.graph.rewrites.dense_blocks import nest_concatenations, pad_pieces
from kilnc.compiler.graph.rewrites.float16_promotion import promote_float16
from kilnc.compiler.graph.rewrites.grouped_queries import group_queries
from kilnc.compiler.graph.rewrites.mixed_precision import round_products
from kilnc.compiler.graph.rewrites.pooling import separate_pooling
from kilnc.compiler.graph.rewrites.projections import merge_projections_rule
from kilnc.compiler.graph.rewrites.scans import sum_in_order
from kilnc.compiler.graph.rewrites.slice_hoisting import hoist_slices
from kilnc.compiler.graph.rewrites.winograd import winograd_rule
from kilnc.compiler.graph.state import Cache, grow_in_place
from kilnc.compiler.kernel import generate_code, generating_code, runtime_code
from kilnc.compiler.records import UNTUNED, Winners, kernel_key
from kilnc.runtime.artifacts.container import Artifact
from kilnc.runtime.artifacts.manifest import (
    CacheEntry,
    KernelEntry,
    Manifest,
    TensorEntry,
    VariantEntry,
)
from kilnc.runtime.artifacts.variants import platform_entry


@dataclass(frozen=True)
class Compilation:
    """An artifact, with the intermediate representations that it came through."""

    graph: Graph
    calls: list[KernelCall]
    program: Program
    artifact: Artifact[Manifest]
    choices: GraphChoices


def compile_graph(
    graph: Graph,
    target: Target,
    bfloat16: bool,
    evaluator: ConstantEvaluator,
    nodes: Sequence[str] = (),
    folded_inputs: Sequence[str] = (),
    progress: Progress = lambda *_: None,
    fake_quantize: bool = False,
    winners: Winners = UNTUNED,
    padding: str | None = None,
    state: Mapping[str, str] | None = None,
) -> Compilation:
    """With `fake_quantize`, quantized operators run in float, one by one as ONNX defines them."""
    choices = GraphChoices(winners)
    graph = bottom_up(graph, partial(_simplify, target, fake_quantize, choices))
    if padding is not None:
        graph = pack_tokens(graph, padding)
    graph, caches = grow_in_place(graph, state) if state and not target.gpu else (graph, [])
    graph = bottom_up(graph, partial(_choose_algorithms, target, bfloat16, choices))
    library = KernelLibrary(replace(target, flushes_subnormals=not target.gpu), winners)
    main = outline(graph, library, choices)  # Layouts, then fusion.
    graph, calls = main.graph, list(main.kernel_calls())

    generate_code((call.kernel for call in calls), progress)  # Schedules, loops, and LLVM.

    # Only now is it known how each schedule wants its constants laid out.
    progress("Packing weights", 0, 1)
    packing = plan_weights(calls, evaluator)
    with generating_code(call.kernel for call in chain(*packing.values())):
        block = place_weights(packing)
        program = build_program(main, block.offsets, [cache.past for cache in caches])
        code = [*_host_code(program, target), *(x.code for x in program.kernels.values())]
    weights = pack_weights(packing, block, evaluator)

    artifact = Artifact[Manifest](
        {
            "producer": f"kilnc {__version__}",
            "inputs": [_describe(node.name, node) for node in graph.inputs],
            "outputs": [
                _describe(name, node, graph.output_ranks.get(name))
                for name, node in graph.outputs.items()
            ],
            "folded_inputs": list(folded_inputs),
            "regions": [
                {
                    "backend": "native",
                    "nodes": list(nodes),
                    "reason": "kilnc compiles every node.",
                    "variants": [_variant(program, calls, target, bfloat16)],
                }
            ],
        },
        [*(memoryview(part) for part in code), weights],
    )
    if caches:
        artifact.manifest["caches"] = list(map(_describe_cache, caches))
    return Compilation(graph, calls, program, artifact, choices)


def _simplify(target: Target, fake_quantize: bool, choices: GraphChoices, graph: Graph) -> Graph:
    graph = promote_float16(graph)
    if not fake_quantize:
        # Early, since the rules below would fold factors into weights that must stay integers.
        graph = rewrite(graph, propagation.EXACT_RULES)
        graph = rewrite(graph, [integer_product_rule(target)])
    graph = rewrite(graph, [*algebra.RULES, *idioms.RULES, drop_idle_taps])
    if not target.gpu:
        graph = rewrite(graph, [group_queries, *group_normalization.RULES, nest_concatenations])
    if not fake_quantize:
        graph = rewrite(graph, propagation.ROUNDING_RULES)
    return rewrite(hoist_slices(graph), [merge_projections_rule(target, choices)])


def _choose_algorithms(
    target: Target, bfloat16: bool, choices: GraphChoices, graph: Graph
) -> Graph:
    """After simplifying, since batch norms fold only into weights that are not yet transformed."""
    if target.gpu:
        graph = rewrite(graph, [recognize_attention])
    else:
        rules = [
            winograd_rule(target, bfloat16, choices),
            recognize_attention,
            sum_in_order,
            separate_pooling,
            block_product_rule(target),
            narrow_weights.decode_blocks_in_product,
            narrow_weights.decode_after_gather,
        ]
        graph = rewrite(graph, rules)
    graph = round_products(graph) if bfloat16 else graph
    last: list[Rule] = [narrow_weights.widen_in_product, narrow_weights.gather_from_tied_weights]
    last += [gate_weights_rule(choices), *planes.RULES, pad_pieces]
    return graph if target.gpu else rewrite(graph, last)


def _host_code(program: Program, target: Target) -> tuple[bytes, bytes]:
    """The thread pool and the driver."""
    if target.gpu:
        return b"", encode_driver(program.instructions)
    # The driver is long and straight, and runs once per call: optimising it would gain nothing.
    driver = emit_driver(program.instructions, program.sizes, target)
    return runtime_code(target.architecture), machine.object_code(driver, target, False)


def _describe(name: str, node: Node, rank: dims.Dim | None = None) -> TensorEntry:
    entry = TensorEntry(name=name, dtype=node.dtype.name, shape=list(map(dims.encode, node.shape)))
    if rank is not None:
        entry["rank"] = dims.encode(rank)
    return entry


def _describe_cache(cache: Cache) -> CacheEntry:
    return {
        "input": _describe(cache.past.name, cache.past),
        "output": _describe(cache.name, cache.present),
        "axis": cache.axis,
        "dtype": cache.dtype.name,
        "in_panels": cache.in_panels,
    }


def _variant(
    program: Program, calls: list[KernelCall], target: Target, bfloat16: bool
) -> VariantEntry:
    """Sections are the runtime, the driver, each kernel, and the weights."""
    operators = {
        call.kernel.symbol: [node.operator.__name__ for node in call.operations] for call in calls
    }
    kernels: list[KernelEntry] = []
    for section, (symbol, kernel) in enumerate(program.kernels.items(), 2):
        key, schedule = kernel_key(kernel.definition), kernel.schedule.to_json()
        kernels.append(
            {"code": section, "operators": operators[symbol], "key": key, "schedule": schedule}
        )
        if target.gpu:
            kernels[-1]["grids"] = list(kernel.resources.grids)
            kernels[-1]["sizes"] = [size.name for size in kernel.definition.sizes]
    return {
        **platform_entry(target, runtime=0),
        "precision": "bf16" if bfloat16 else "tf32" if target.has_tf32 else "f32",
        "operands": _narrowest_operands(calls),
        "driver": 1,
        "weights": 2 + len(program.kernels),
        "kernels": kernels,
        "steps": program.steps,
        "sizes": [size.name for size in program.sizes],
        "blocks": program.blocks,
        "arena": {"bytes": program.planned_bytes, "lower_bound": program.least_bytes},
        "output_blocks": program.output_blocks,
    }


def _narrowest_operands(calls: list[KernelCall]) -> str:
    products = (node for call in calls for node in call.operations if node.instance.multiply_adds)
    types = (dtypes.float32, *(node.inputs[0].dtype for node in products))
    return min(types, key=lambda dtype: dtype.bits).name
