"""Feeds from a text file, by way of the model's tokenizer or the user's function."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kilnc.base.errors import InputError, UnsupportedError, brief
from kilnc.compiler.onnx.protos import required_inputs
from kilnc.compiler.onnx.state import state_pairs
from kilnc.compression.graph.network import Network
from kilnc.runtime import TensorSpec
from kilnc.runtime.models.streams import first_shape

# A Hugging Face repository or folder, or a function from one line to its feeds.
Processor: TypeAlias = str | os.PathLike[str] | Callable[[str], Mapping[str, Any]]
_WINDOW = 512  # Tokens in one sample.
_INPUTS: dict[str, Callable[[list[int]], Any]] = {
    "input_ids": lambda ids: ids,
    "attention_mask": np.ones_like,
    "token_type_ids": np.zeros_like,
    "position_ids": lambda ids: np.arange(len(ids)),
}


def text_feeds(
    path: Path, processor: Processor | None, network: Network
) -> Iterator[Mapping[str, Any]]:
    """Each line is a sample. A decoder with a KV cache gets windows of the whole text instead."""
    if callable(processor):
        return (processor(line.strip()) for line in _lines(path) if line.strip())
    state: dict[str, str] = {}
    with suppress(InputError):
        state = state_pairs(network.source.proto, "auto")
    names = [info.name for info in required_inputs(network.source.proto)]
    if unknown := [name for name in names if name not in {*_INPUTS, *state}]:
        raise InputError(
            f"A tokenizer cannot make the input {unknown[0]!r}. Give a function as the processor."
        )

    def spec(name: str) -> TensorSpec:
        return TensorSpec.of(name, network.tensors[name].dtype, network.tensors[name].shape)

    empty = {
        x: np.zeros(first_shape(spec(x), spec(y), {}, 1), spec(x).dtype) for x, y in state.items()
    }
    tokenizer = _tokenizer(processor, network.source.path)
    samples = _windows(path, tokenizer) if state else _sentences(path, tokenizer)
    return (
        {x: np.array([_INPUTS[x](ids)]) for x in names if x not in state} | empty for ids in samples
    )


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8. Save it with that encoding.") from None


def _sentences(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    tokenizer.enable_truncation(_WINDOW)
    return (tokenizer.encode(line.strip()).ids for line in _lines(path) if line.strip())


def _windows(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    """A short last window counts only if it is the only one, so that all have one shape."""
    start, waiting, is_first = tokenizer.encode("").ids[:1], list[int](), True
    for line in _lines(path):
        waiting += tokenizer.encode(line, add_special_tokens=False).ids
        while len(start + waiting) >= _WINDOW:
            yield (start + waiting)[:_WINDOW]
            waiting, is_first = waiting[_WINDOW - len(start) :], False
    if is_first and waiting:
        yield start + waiting


def _tokenizer(given: str | os.PathLike[str] | None, model: Path | None) -> Any:
    """By default it lies beside the model, or beside the folder that the model is in."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UnsupportedError("Text needs an extra: pip install 'kilnc[generate]'") from None
    folders = (
        [Path(given).expanduser()] if given else list(model.absolute().parents[:2] if model else ())
    )
    found = next((x / "tokenizer.json" for x in folders if (x / "tokenizer.json").is_file()), None)
    if found is None and (given is None or folders[0].exists()):
        where = f"in {given}" if given else "beside the model"
        raise InputError(f"Found no tokenizer.json {where}. Give its folder as the processor.")
    try:
        tokenizer = (
            Tokenizer.from_file(str(found)) if found else Tokenizer.from_pretrained(str(given))
        )
    except Exception as error:  # The library raises no class of its own.
        raise InputError(f"Cannot load the tokenizer {found or given}: {brief(error)}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
