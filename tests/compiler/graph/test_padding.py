"""`padding=`: real tokens are as without it, padded ones are zero, and a leak is refused."""

import numpy as np
import pytest

import kilnc
from kilnc.base import dims
from tests.support.models import Builder, assert_close, normal, reference, run

WIDTH, HEADS = 16, 2
MASKS = {
    "right": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]],
    "left": [[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]],
    "holes": [[1, 0, 1, 0, 1], [0, 1, 1, 0, 0]],
    "empty rows": [[0, 0, 0], [1, 1, 0], [0, 0, 0]],
    "nothing": [[0, 0]],
    "long": (np.arange(300) < [[300], [7], [150]]),
}


class Encoder(Builder):
    def __init__(self, shape=("batch", "length")):
        super().__init__()
        self.random = np.random.default_rng(0)
        self.ids, self.mask = (self.input(name, shape, np.int64) for name in ("ids", "mask"))
        self.keep = self.Cast(self.mask, to=1)
        self.embedded = self.Gather(normal(self.random, 50, WIDTH), self.ids)

    def dense(self, x):
        return self.Add(
            self.MatMul(x, normal(self.random, WIDTH, WIDTH) / 4), normal(self.random, WIDTH)
        )

    def heads(self, x, order=(0, 2, 1, 3)):
        split = self.Reshape(self.dense(x), np.array([0, 0, HEADS, WIDTH // HEADS]))
        return self.Transpose(split, perm=order)

    def masked(self, scores):
        keep = self.Unsqueeze(self.keep, np.array([1, 2]))
        return self.Add(scores, self.Mul(self.Sub(1.0, keep), -10000.0))

    def layer(self, x, masked=None):
        scores = self.MatMul(self.heads(x), self.heads(x, (0, 2, 3, 1)))
        self.weights_of_keys = self.Softmax(
            (masked or self.masked)(scores), name=f"attention{len(self.nodes)}"
        )
        mixed = self.Transpose(self.MatMul(self.weights_of_keys, self.heads(x)), perm=(0, 2, 1, 3))
        x = self.Add(x, self.dense(self.Reshape(mixed, np.array([0, 0, WIDTH]))))
        x = self.LayerNormalization(x, normal(self.random, WIDTH))
        rows = self.Gelu(self.dense(self.Reshape(x, np.array([-1, WIDTH]))))
        return self.Add(x, self.Reshape(rows, self.Shape(x)))

    def encoded(self):
        return self.layer(self.layer(self.embedded))


def feeds_for(mask):
    mask = np.array(mask, np.int64)
    return {"ids": np.random.default_rng(1).integers(50, size=mask.shape), "mask": mask}


def check(proto, zeroed=lambda y, mask: y, masks=None, **options):
    model = kilnc.compile(proto, padding="mask", **options)
    for feeds in map(feeds_for, masks or MASKS.values()):
        assert_close(run(model, feeds)[0], zeroed(reference(proto, feeds)[0], feeds["mask"]), 1e-4)
    return model


def by_token(y, mask):
    return y * mask[..., None]


def test_only_real_tokens_are_multiplied_by_weights(tmp_path):
    b = Encoder()
    check(b.model(b.encoded()), by_token).save(tmp_path / "model.kiln")
    model = kilnc.load(tmp_path / "model.kiln")
    sizes = model.time_steps(feeds_for(MASKS["right"]))[1]
    rows = [
        dims.evaluate(dims.decode(step["shape"][-2]), sizes)
        for step in model.variant["steps"]
        if step["kind"] == "launch" and step["operations"] and len(step["shape"]) < 4
    ]
    assert set(rows) == {8}


@pytest.mark.parametrize("mask", [MASKS["holes"], [[1, 1, 0]], [[1], [0]]])
def test_fixed_shapes(mask):
    b = Encoder(np.shape(mask))
    check(b.model(b.encoded()), by_token, [mask])


@pytest.mark.parametrize("position", [0, -1])
def test_a_classifier_reads_its_token_even_if_that_is_padded(position):
    b = Encoder()
    check(b.model(b.dense(b.Gather(b.encoded(), np.int64(position), axis=1))))


def test_a_masked_mean():
    b = Encoder()
    keep, along = b.Unsqueeze(b.keep, np.array([2])), np.array([1])
    total = b.ReduceSum(b.Mul(b.encoded(), keep), along)
    check(b.model(b.Div(total, b.Max(b.ReduceSum(keep, along), 1e-9))))


def test_a_masked_maximum():
    b = Encoder()
    is_real = b.Unsqueeze(b.Cast(b.mask, to=9), np.array([2]))
    check(b.model(b.ReduceMax(b.Where(is_real, b.encoded(), -1e9), np.array([1]))))


def test_positions_that_are_counted_from_the_ids():
    b = Encoder()
    counted = b.CumSum(b.Cast(b.Greater(b.ids, np.int64(9)), to=7), np.int64(1))
    check(
        b.model(b.layer(b.Add(b.embedded, b.Gather(normal(b.random, 301, WIDTH), counted)))),
        by_token,
    )


def test_an_output_with_the_length_first():
    b = Encoder()
    check(b.model(b.Transpose(b.encoded(), perm=(1, 0, 2))), lambda y, mask: by_token(y, mask.T))


LEAKS = {
    "mean": lambda b: b.ReduceMean(b.encoded(), np.array([1]), name="leak"),
    "scan": lambda b: b.CumSum(b.encoded(), np.int64(1), name="leak"),
    "convolution": lambda b: b.Conv(
        b.Transpose(b.embedded, perm=(0, 2, 1)), normal(b.random, 4, WIDTH, 3), name="leak"
    ),
    "shift": lambda b: b.Slice(b.encoded(), *np.array([[1], [99], [1]]), name="leak"),
    "sort": lambda b: b.TopK(b.encoded(), np.array([1]), axis=1, outputs=2, name="leak")[0],
    "no mask": lambda b: b.layer(b.embedded, lambda scores: scores),
    "inverted mask": lambda b: b.layer(
        b.embedded, lambda x: b.Add(x, b.Mul(b.Unsqueeze(b.keep, np.array([1, 2])), -1e9))
    ),
    "mask of queries": lambda b: b.layer(
        b.embedded,
        lambda x: b.Add(x, b.Mul(b.Sub(1.0, b.Unsqueeze(b.keep, np.array([1, 3]))), -1e9)),
    ),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_is_refused_by_name(leak):
    b = Encoder()
    with pytest.raises(kilnc.UnsupportedError, match=r"Node '(leak|attention\d+)'.*'mask' is 0"):
        kilnc.compile(b.model(LEAKS[leak](b)), padding="mask")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "masks"}, "Cannot apply `padding`.*'mask'"),
        ({"padding": True}, "Cannot apply `padding`"),
        ({"padding": "mask", "backends": ["native", "onnxruntime"]}, "Only native code"),
    ],
)
def test_bad_arguments(options, message):
    b = Encoder()
    with pytest.raises(kilnc.KilnError, match=message):
        kilnc.compile(b.model(b.encoded()), **options)
