"""Tiny language models, as ONNX Runtime GenAI's builder writes them and as exporters spell them."""

import json

import numpy as np
import onnx

from tests.support.models import Builder, normal

MICROSOFT = {"domain": "com.microsoft"}
WORDS, WIDTH, HEADS, GROUPS, SIZE, CONTEXT = 1100, 64, 4, 2, 16, 700


def packed(codes, bits):
    """Along the last axis, the first code in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % each)])
    runs = codes.reshape(*codes.shape[:-1], -1, each).astype(np.uint8)
    return (runs << np.arange(0, 8, bits, dtype=np.uint8)).sum(-1, dtype=np.uint8)


def named(model, outputs):
    """Renames the outputs."""
    graph = model.graph
    names = {x.name: y for x, y in zip(graph.output, outputs, strict=False)}
    for info in graph.output:
        info.name = names.get(info.name, info.name)
    for node in graph.node:
        node.input[:] = [names.get(x, x) for x in node.input]
        node.output[:] = [names.get(x, x) for x in node.output]
    return model


def decoder(spelled_out=False, layers=2, dtype=np.float32):
    """With grouped queries, a KV cache and tied weights."""
    b, random = Builder(21), np.random.default_rng(0)
    ids = b.input("input_ids", ("batch", "length"), np.int64)
    mask = b.input("attention_mask", ("batch", "total"), np.int64)
    table = b.Identity((normal(random, WORDS, WIDTH) / 2).astype(dtype))
    x, presents, names = b.Gather(table, ids), [], ["logits"]

    def project(x, rows, columns):
        return b.MatMul(x, (normal(random, rows, columns) * 2 / rows**0.5).astype(dtype))

    for layer in range(layers):
        shape = "batch", GROUPS, "past", SIZE if spelled_out else "kv_cache_dim"
        past = [b.input(f"past_key_values.{layer}.{y}", shape, dtype) for y in ("key", "value")]
        normed = b.SimplifiedLayerNormalization(x, np.ones(WIDTH, dtype))
        parts = [project(normed, WIDTH, count * SIZE) for count in (HEADS, GROUPS, GROUPS)]
        mixed, *present = (_spelled if spelled_out else _fused)(b, parts, past, mask, dtype)
        x = b.Add(b.Mul(x, dtype(0.1)), project(b.Tanh(mixed), WIDTH, WIDTH))
        presents, names = (
            presents + present,
            [*names, f"present.{layer}.key", f"present.{layer}.value"],
        )
    return named(b.model(b.MatMul(x, b.Transpose(table)), *presents), outputs=names)


def _fused(b, parts, past, mask, dtype):
    ends = b.Cast(b.Sub(b.ReduceSum(mask, [1], keepdims=0), 1), to=onnx.TensorProto.INT32)
    total = b.Cast(b.Gather(b.Shape(mask), 1), to=onnx.TensorProto.INT32)
    angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(SIZE // 2))
    tables = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, **MICROSOFT}
    return b.GroupQueryAttention(*parts, *past, ends, total, *tables, outputs=3, **options)


def _spelled(b, parts, past, mask, dtype):
    query, *new = (b.Transpose(b.Reshape(x, [0, 0, -1, SIZE]), perm=[0, 2, 1, 3]) for x in parts)
    present = [b.Concat(*pair, axis=2) for pair in zip(past, new, strict=True)]
    wide = (b.Expand(b.Unsqueeze(x, [2]), [1, 1, HEADS // GROUPS, 1, 1]) for x in present)
    keys, values = (b.Reshape(x, [0, HEADS, -1, SIZE]) for x in wide)
    scores = b.Mul(b.MatMul(query, b.Transpose(keys, perm=[0, 1, 3, 2])), dtype(SIZE**-0.5))
    start, end = (b.Gather(b.Shape(x), 2) for x in (past[0], present[0]))
    is_seen = b.LessOrEqual(b.Range(0, end, 1), b.Unsqueeze(b.Range(start, end, 1), [1]))
    is_real = b.Cast(b.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.BOOL)
    bias = b.Where(b.And(is_seen, is_real), dtype(0), dtype(-1e4))
    mixed = b.MatMul(b.Softmax(b.Add(scores, bias)), values)
    return b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH]), *present


def token_feeds(ids, start=0):
    """For the tokens of `ids` from `start` on."""
    return {"input_ids": ids[:, start:], "attention_mask": np.ones(ids.shape, np.int64)}


def empty_state(model, batch=1, dtype=np.float32):
    names = (x.name for x in model.graph.input if "past" in x.name)
    return {name: np.zeros((batch, GROUPS, 0, SIZE), dtype) for name in names}


def write_folder(folder, model, name="model.onnx", encoding="utf-8-sig"):
    """Its tokens are bytes, then `<end>`, and then words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    pieces += [f"Ġw{number}" for number in range(WORDS - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    (path := folder / name).parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}>"
    settings = {
        "chat_template": template,
        "eos_token": {"__type": "AddedToken", "content": "<end>"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding)
    config = {"eos_token_id": [256], "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
