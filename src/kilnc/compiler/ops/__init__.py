"""The operator library: each operator is a function from tensors and attributes to one tensor.

Nothing here knows of ONNX, buffer layouts or schedules. An operator's result type, shape
constraints, constant folding and fusion are all derived from its tensor expression. To add one,
write it in the module for its kind and import it below; `graph.apply(ops.NAME, ...)` makes a node.

    @elementwise  # On scalars. Any other operator returns `te.tabulate(shape, element, name)`.
    def shrink(x: Expr, *, limit: float) -> Expr:
        return te.where(abs(x) > limit, x, 0)

Attributes are keyword-only and hashable. Accesses are not bounds-checked: an operator passes
`te.tabulate` the `Requirement`s that keep them in range. The names of operators, attributes and
tensors are part of tuning keys and manifests, so existing ones cannot change.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from kilnc.compiler.ops.attention import attend, visible_tiles
from kilnc.compiler.ops.blockwise import (
    BlockFormat,
    dequantize_blocks,
    in_dot_order,
    integer_matmul_blocks,
    matmul_blocks,
    matmul_narrow,
    pack_words,
    reduce_blocks,
    signed_offset,
    unpack_bytes,
)
from kilnc.compiler.ops.caches import append, append_ragged, cache, checked_position
from kilnc.compiler.ops.contractions import convolve, convolve_planes, matmul
from kilnc.compiler.ops.elementwise import (
    ELEMENTWISE,
    Operator,
    absolute,
    acos,
    add,
    and_,
    asin,
    atan,
    cast,
    ceil,
    cos,
    divide,
    elu,
    equal,
    erf,
    exp,
    floor,
    gelu,
    gelu_tanh,
    hard_sigmoid,
    isinf,
    isnan,
    leaky_relu,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    modulo,
    multiply,
    negate,
    not_,
    or_,
    power,
    reciprocal,
    reinterpret,
    relu,
    remainder,
    rint,
    shift_left,
    shift_right,
    sigmoid,
    sign,
    sin,
    small_power,
    softplus,
    softsign,
    sqrt,
    subtract,
    tan,
    tanh,
    tanh_of_softplus,
    where,
    xor,
)
from kilnc.compiler.ops.formulas import Call, formula
from kilnc.compiler.ops.hyperbolic import acosh, asinh, atanh, cosh, expm1, log1p, sinh
from kilnc.compiler.ops.indexing import (
    gather,
    gather_elements,
    gather_nd,
    overwrite,
    reverse_prefixes,
    scatter_elements,
    scatter_nd,
)
from kilnc.compiler.ops.narrow_types import decode, encode
from kilnc.compiler.ops.opaque import SEQUENTIAL, control, result
from kilnc.compiler.ops.pooling import (
    Window,
    average_pool,
    max_pool,
    max_pool_positions,
    neighbours_sum,
    overlap_windows,
    sum_pool,
)
from kilnc.compiler.ops.quantization import (
    compensation,
    dequantize,
    flip_sign,
    quantize,
    reaches,
    requantize,
)
from kilnc.compiler.ops.randomness import random
from kilnc.compiler.ops.reductions import (
    log_softmax,
    mean,
    normalize,
    position_of_extreme,
    reduce,
    softmax,
)
from kilnc.compiler.ops.roi_align import (
    roi_align,
    roi_bin_size,
    roi_pixels,
    roi_positions,
    roi_start,
    roi_weights,
)
from kilnc.compiler.ops.running import chunk_counts, running_sum, true_positions
from kilnc.compiler.ops.sampling import (
    Filter,
    grid_sample,
    is_inside,
    nearest_index,
    resample,
    sample_taps,
    source_positions,
    tap_weights,
)
from kilnc.compiler.ops.scans import cumulative_sum, positions_of_steps
from kilnc.compiler.ops.shapes import (
    arange,
    concat,
    conform,
    copy,
    diagonal,
    expand,
    extend,
    literal,
    pad,
    repeat,
    replaced,
    reshape,
    slice_axis,
    tile,
    transpose,
    triangle,
)
from kilnc.compiler.ops.signal import (
    chirp,
    complex_multiply,
    fold_conjugates,
    fourier_basis,
    frames,
    mel_edges,
    triangular_filters,
    twiddles,
)
from kilnc.compiler.ops.sorting import (
    argsort,
    chunk_minima,
    lexicographic_order,
    sort_key,
)
from kilnc.compiler.ops.suppression import suppress_overlaps
from kilnc.compiler.ops.transposed_convolution import phase_weights, weave_phases
from kilnc.compiler.ops.winograd import (
    TILE_SIZES,
    winograd_image,
    winograd_result,
    winograd_strips,
    winograd_weights,
)
from kilnc.compiler.ops.winograd_lines import (
    Line,
    line_image,
    line_products,
    line_result,
    line_weights,
)
