"""The sweep's cases: each operator in ONNX's text syntax, with the sizes to time it at.

Lowercase letters in a shape are dimensions that the sizes fill in. An input whose name is in
capitals is a weight. An integer input holds indices below the least size, and `u` is in (0, 1).
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

Sizes = dict[str, dict[str, int]]


class Case(NamedTuple):
    inputs: str
    nodes: str
    sizes: Sizes


def named(letters: str, **sizes: tuple[int, ...]) -> Sizes:
    return {name: dict(zip(letters, values, strict=True)) for name, values in sizes.items()}


MATRIX = named(
    "rc", small=(24, 40), usual=(400, 768), large=(2048, 2048), tall=(10**5, 3), wide=(3, 10**5)
)
IMAGE = named(
    "nhw", small=(1, 8, 8), usual=(1, 56, 56), large=(2, 126, 126), tall=(1, 1600, 4),
    wide=(1, 4, 1600),
)  # fmt: skip
PHOTO = named("hw", small=(64, 48), usual=(480, 640), large=(1536, 2048), tall=(4000, 40))
PRODUCT = named(
    "rkc", small=(8, 24, 16), usual=(128, 384, 512), large=(512, 768, 640), row=(1, 2048, 2048),
    column=(2048, 2048, 1), deep=(8, 10**5, 8), outer=(1024, 2, 1024), tall=(10**5, 8, 4),
)  # fmt: skip
SEQUENCE = named("tn", small=(4, 1), usual=(100, 1), large=(125, 8), wide=(2, 200))
SOUND = named("t", small=(800,), usual=(32000,), large=(320000,))
LIST = named("n", small=(100,), usual=(10**4,), large=(10**5,))

X, U, B, N = "float[r,c] x", "float[r,c] u", "bool[r,c] x", "int32[r,c] x"
MAP, RGB = "float[n,32,h,w] x", "float[1,3,h,w] x"
CASES: dict[str, Case] = {}


def add(name: str, inputs: str, nodes: str = "", sizes: Sizes = MATRIX, **constants: list) -> None:
    """Without `nodes`, the operator is `name`. `$` stands for its attributes and all the inputs."""
    arguments = ", ".join([*(part.split()[-1] for part in inputs.split(", ")), *constants])
    operator = name.split()[0]
    nodes = (nodes or "$").replace("$", f"({arguments})")
    nodes = nodes if " = " in nodes else f"y = {operator} {nodes}"
    for key, values in constants.items():
        kind = "floats" if isinstance(values[0], float) else "ints"
        nodes = f"{key} = Constant<value_{kind}={values}>() {nodes}"
    CASES[name] = Case(inputs, nodes, sizes)


UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Hardmax
    Identity IsInf IsNaN LeakyRelu LogSoftmax LpNormalization Mish Neg NonZero Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Tan Tanh ThresholdedRelu Transpose
    Trilu"""
for name in UNARY.split():
    add(name, X)
for name in "Acos", "Asin", "Atanh", "Log", "Sqrt":
    add(name, U)
for name in "Add", "Div", "Equal", "Greater", "LessOrEqual", "Max", "Mean", "Min", "Mul", "PRelu":
    add(name, f"{X}, float[r,c] z")
for name in "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare":
    add(f"Reduce{name} rows", U, axes=[1])
for name in "Max", "Mean", "LogSumExp":
    add(f"Reduce{name} columns", U, axes=[0])
    add(f"Reduce{name} all", U)
for axis, name in enumerate(("columns", "rows")):
    at = f"<axis={axis}>"
    add(f"ArgMax {name}", X, f"{at} $")
    add(f"Concat {name}", f"{X}, float[r,c] z", f"{at} $")
    add(f"Compress {name}", f"{X}, bool[{'rc'[axis]}] keep", f"{at} $")
    add(f"CumSum {name}", X, f"axis = Constant<value_int={axis}>() y = CumSum(x, axis)")
    add(f"Gather {name}", f"{X}, int64[{'rc'[axis]}] i", f"{at} $")
    add(f"GatherElements {name}", f"{X}, int64[r,c] i", f"{at} $")
    add(
        f"ScatterElements {name}",
        f"{X}, int64[r,c] i, float[r,c] z",
        f'<axis={axis}, reduction="add"> $',
    )
    add(f"Slice {name}", X, starts=[1], ends=[10**9], axes=[axis], steps=[2])
    add(f"Slice {name} backwards", X, starts=[-1], ends=[-(10**9)], axes=[axis], steps=[-1])
    add(f"Split {name}", X, f"y, z = Split<axis={axis}, num_outputs=2>(x)")
    add(f"TopK {name}", X, f"y, i = TopK{at}$", k=[3])
for mode in "constant", "edge", "reflect":
    add(f"Pad {mode}", X, f'<mode="{mode}"> $', pads=[2, 1, 1, 2])
for name, code in ("half", 10), ("double", 11), ("int32", 6), ("int64", 7), ("bool", 9):
    add(f"Cast to {name}", X, f"<to={code}> $")
for name in "And", "Or", "Xor":
    add(name, f"{B}, bool[r,c] z")
add("Not", B)
add("NonZero of flags", B)
add("Add a row", f"{X}, float[c] z")
add("Sub a column", f"{X}, float[r,1] z")
add("Add integers", f"{N}, int32[r,c] z")
add("BitwiseAnd", f"{N}, int32[r,c] z")
add("Div integers", N, "d = Constant<value=int32 {7}>() y = Div(x, d)")
add("Mod integers", N, "d = Constant<value=int32 {7}>() y = Mod(x, d)")
add("Mod", f"{X}, {U}", "<fmod=1> $")
add("Pow", f"{U}, float[r,c] z")
add("Pow by a constant", U, exponent=[1.5])
add("Clip", X, "a = Constant<value_float=0.0>() b = Constant<value_float=1.0>() y = Clip(x, a, b)")
add("Where", f"bool[r,c] b, {X}, float[r,c] z")
add("Softmax columns", X, "<axis=0> $")
add("LayerNormalization", f"{X}, float[c] scale, float[c] shift")
add("RMSNormalization", f"{X}, float[c] scale")
add("Tile", X, repeats=[2, 2])
add("Expand", f"float[r,1] z, {X}", "s = Shape(x) y = Expand(z, s)")
add("GatherND", f"{X}, int64[r,c,2] i")
add("ScatterND", f"{X}, int64[r,1] i, float[r,c] z", '<reduction="add"> $')
add("OneHot", "int64[n] i", sizes=LIST, depth=[32], values=[0.0, 1.0])
add("Unique", "int64[n] i", sizes=LIST)
add("TopK of all", "float[n] x", "k = Shape(x) y, i = TopK(x, k)", LIST)
add("NonMaxSuppression", "float[1,n,4] u, float[1,1,n] z", "$", LIST, most=[100], overlap=[0.5])
add("QuantizeLinear", X, scale=[0.05])
add("DequantizeLinear", "uint8[r,c] x", scale=[0.05])
add("DynamicQuantizeLinear", X, "y, scale, zero = DynamicQuantizeLinear(x)")
add("NegativeLogLikelihoodLoss", f"{X}, int64[r] i")
add("SoftmaxCrossEntropyLoss", f"{X}, int64[r] i")

add("MatMul", "float[r,k] x, float[k,c] z", sizes=PRODUCT)
add("MatMul in batches", "float[n,h,w] x, float[n,w,h] z", sizes=IMAGE)
add(
    "MatMul by weights",
    "float[r,768] x, float[768,256] W",
    sizes=named("r", row=(1,), few=(5,), usual=(128,), large=(1280,)),
)
add(
    "MatMul transposed",
    "float[n,120,t] x, float[120,640] W",
    "z = Transpose<perm=[0,2,1]>(x) y = MatMul(z, W)",
    SEQUENCE,
)
add("Gemm of a transposed left", "float[k,r] x, float[k,c] z", "<transA=1> $", PRODUCT)
add("Gemm of a transposed right", "float[r,k] x, float[c,k] z, float[c] b", "<transB=1> $", PRODUCT)
add("MatMulInteger", "uint8[r,k] x, uint8[k,c] z", sizes=PRODUCT)
add("Einsum", f"{X}, float[r,c] z", '<equation="ij,ij->i"> $')
add(
    "Attention",
    "float[n,8,t,64] q, float[n,8,t,64] k, float[n,8,t,64] v",
    "<is_causal=1> $",
    SEQUENCE,
)
for name, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
    weights = f"float[1,{gates * 128},64] W, float[1,{gates * 128},128] R"
    add(name, f"float[t,n,64] x, {weights}", "<hidden_size=128> $", SEQUENCE)

for name, weights, attributes in (
    ("pointwise", "64,32,1,1", ""),
    ("3 x 3", "32,32,3,3", "<pads=[1,1,1,1]>"),
    ("5 x 5", "32,32,5,5", "<pads=[2,2,2,2]>"),
    ("strided", "64,32,3,3", "<pads=[1,1,1,1], strides=[2,2]>"),
    ("dilated", "32,32,3,3", "<pads=[4,4,4,4], dilations=[4,4]>"),
    ("grouped", "32,4,3,3", "<pads=[1,1,1,1], group=8>"),
    ("depthwise", "32,1,3,3", "<pads=[1,1,1,1], group=32>"),
    ("multiplying", "64,1,3,3", "<pads=[1,1,1,1], group=32>"),
    ("to one channel", "1,32,3,3", "<pads=[1,1,1,1]>"),
):
    add(f"Conv {name}", f"{MAP}, float[{weights}] W", f"{attributes} $", IMAGE)
add("Conv blur", f"{RGB}, float[3,1,5,5] W", "<pads=[2,2,2,2], group=3> $", PHOTO)
add(
    "Conv blur by 2",
    f"{RGB}, float[3,1,5,5] W",
    "<pads=[2,2,2,2], strides=[2,2], group=3> $",
    PHOTO,
)
add("Conv of sound", "float[1,1,t] x, float[128,1,10] W", "<strides=[5]> $", SOUND)
add("Conv filter", "float[1,1,t] x, float[1,1,65] W", "$", SOUND)
add("ConvInteger", "uint8[n,32,h,w] x, uint8[32,32,3,3] W", "<pads=[1,1,1,1]> $", IMAGE)
add("ConvTranspose", f"{MAP}, float[32,16,4,4] W", "<strides=[2,2], pads=[1,1,1,1]> $", IMAGE)
for size, stride in (2, 2), (3, 2), (3, 1), (13, 1), (31, 1):
    window = f"<kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[(size - 1) // 2] * 4}> $"
    for name in "MaxPool", "AveragePool":
        add(f"{name} {size} by {stride}", MAP, window, IMAGE)
for name, stride in product(("MaxPool", "AveragePool"), (1, 2)):
    window = f"<kernel_shape=[3,3], strides=[{stride},{stride}], pads=[1,1,1,1]> $"
    add(f"{name} of a photo by {stride}", RGB, window, PHOTO)
add("MaxPool with indices", MAP, "y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", IMAGE)
add("LpPool", MAP, "<kernel_shape=[3,3]> $", IMAGE)
for name in "GlobalAveragePool", "GlobalMaxPool", "MeanVarianceNormalization":
    add(name, MAP, sizes=IMAGE)
CHANNELS = "float[32] S, float[32] T"
add("BatchNormalization", f"{MAP}, {CHANNELS}, float[32] M, float[32] U", sizes=IMAGE)
add("InstanceNormalization", f"{MAP}, {CHANNELS}", sizes=IMAGE)
add("GroupNormalization", f"{MAP}, {CHANNELS}", "<num_groups=8> $", IMAGE)
add("LRN", MAP, "<size=5> $", IMAGE)
add("DepthToSpace", MAP, "<blocksize=2> $", IMAGE)
add("SpaceToDepth", MAP, "<blocksize=2> $", IMAGE)
add("Transpose to channels last", MAP, "<perm=[0,2,3,1]> $", IMAGE)
add("Transpose of heads", MAP, "<perm=[0,2,1,3]> $", IMAGE)
add("Transpose of a photo", "uint8[h,w,3] x", "<perm=[2,0,1]> $", PHOTO)
add(
    "RoiAlign", f"{MAP}, float[100,4] u, int64[100] i", "<output_height=7, output_width=7> $", IMAGE
)
for mode in "nearest", "linear", "cubic":
    add(
        f"Resize {mode} up",
        MAP,
        f'<mode="{mode}"> (x, , scales)',
        IMAGE,
        scales=[1.0, 1.0, 2.0, 2.0],
    )
    add(f"Resize {mode} down", RGB, f'<mode="{mode}"> (x, , , to)', PHOTO, to=[1, 3, 224, 224])
    add(f"GridSample {mode}", f"{MAP}, float[n,h,w,2] u", f'<mode="{mode}"> $', IMAGE)
add(
    "Resize antialiased",
    RGB,
    '<mode="linear", antialias=1> (x, , , to)',
    PHOTO,
    to=[1, 3, 224, 224],
)

FRAMES = "a = Constant<value_int=160>() b = Constant<value_int=400>() w = HannWindow(b)"
MEL = """power = ReduceSumSquare<keepdims=0>(z, axes) n = Constant<value_int=80>()
    rate = Constant<value_int=16000>() low = Constant<value_float=0.0>()
    high = Constant<value_float=8000.0>() m = MelWeightMatrix(n, b, rate, low, high)
    y = MatMul(power, m)"""
add("STFT", "float[1,t,1] x", f"{FRAMES} y = STFT(x, a, w, b)", SOUND)
add("MelWeightMatrix", "float[1,t,1] x", f"{FRAMES} z = STFT(x, a, w, b) {MEL}", SOUND, axes=[3])
add(
    "DFT",
    "float[t,512,1] x",
    "axis = Constant<value_int=1>() y = DFT(x, , axis)",
    named("t", small=(1,), usual=(100,), large=(1000,)),
)
