"""Tensor expressions: what a kernel computes, with nothing said of how.

    k = te.reduce_axis((0, 512), name="k")
    c = te.compute((n, 256), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

`docs/kernels.md` teaches the language. The compiler's own operators are written in it too, but with
`tabulate` and `summed_index`, whose indices are `Dim`s.
"""

from kilnc.te.expr import (
    Apply,
    Combiner,
    Const,
    Expr,
    Guard,
    IndexValue,
    Intrinsic,
    Load,
    Lookup,
    Operand,
    Reduce,
    Source,
)

# isort: split
# `expr` comes first, since it completes the cycle with the modules below.
from kilnc.te.analysis import checks_indices, cost, factors
from kilnc.te.functions import absolute as abs
from kilnc.te.functions import (
    cast,
    ceil,
    choose,
    clip,
    cos,
    equal,
    erf,
    exp,
    exp_negative,
    floor,
    fmod,
    gelu,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    modulo,
    power,
    reinterpret,
    rint,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from kilnc.te.language import compute, reduce_axes, reduce_axis, refusing_deep_expressions, size_var
from kilnc.te.reductions import (
    Reducer,
    argmax,
    argmin,
    largest,
    prod,
    reducer,
    sum,
    summed_index,
)
from kilnc.te.reductions import greatest as max
from kilnc.te.reductions import least as min
from kilnc.te.rewrite import (
    Context,
    guarded_loads,
    map_in_context,
    replace_loads,
    replace_nodes,
    strict,
    substitute,
    under_guards,
    walk,
)
from kilnc.te.simplify import apply, as_dim, as_expr, const, guard, index_value, lookup
from kilnc.te.tensor import (
    Tensor,
    defined_as,
    map_tensors,
    placeholder,
    stages_of,
    tabulate,
    unused_name,
)

# The language.
__all__ = [
    "Expr",
    "Tensor",
    "abs",
    "argmax",
    "argmin",
    "cast",
    "ceil",
    "clip",
    "compute",
    "const",
    "cos",
    "equal",
    "erf",
    "exp",
    "floor",
    "fmod",
    "gelu",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "prod",
    "reduce_axes",
    "reduce_axis",
    "reducer",
    "rint",
    "sigmoid",
    "sin",
    "size_var",
    "sqrt",
    "strict",
    "sum",
    "tanh",
    "where",
]
# For the compiler only.
__all__ += [
    "Apply",
    "Combiner",
    "Const",
    "Context",
    "Guard",
    "IndexValue",
    "Intrinsic",
    "Load",
    "Lookup",
    "Operand",
    "Reduce",
    "Reducer",
    "Source",
    "apply",
    "as_dim",
    "as_expr",
    "checks_indices",
    "choose",
    "cost",
    "defined_as",
    "exp_negative",
    "factors",
    "guard",
    "guarded_loads",
    "index_value",
    "largest",
    "lookup",
    "map_in_context",
    "map_tensors",
    "modulo",
    "refusing_deep_expressions",
    "reinterpret",
    "replace_loads",
    "replace_nodes",
    "stages_of",
    "substitute",
    "summed_index",
    "tabulate",
    "under_guards",
    "unused_name",
    "walk",
]
