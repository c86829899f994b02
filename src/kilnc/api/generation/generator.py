"""`TextGenerator`."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import numpy as np

from kilnc.api.generation.folders import ModelFolder
from kilnc.api.generation.sampling import Sampler, whole_number
from kilnc.api.generation.text import Prompt, Tokenizer, stop_strings, until_stop
from kilnc.api.model import compile
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, ModelError, UnsupportedError
from kilnc.base.hub import is_remote, local_path
from kilnc.runtime import Model, Stream, load
from kilnc.runtime.models.loading import is_compiled

_CHUNK = 256  # Tokens of a prompt in one call: enough for the products' speed, and little memory.
_LOGITS = "logits"
# Each input that a decoder may have, from the new tokens and the number of those before them.
_INPUTS: dict[str, Callable[[Sequence[int], int], Any]] = {
    "input_ids": lambda tokens, past: [tokens],
    "attention_mask": lambda tokens, past: np.ones((1, past + len(tokens)), np.int64),
    "position_ids": lambda tokens, past: [range(past, past + len(tokens))],
    "use_cache_branch": lambda tokens, past: [past > 0],
    "num_logits_to_keep": lambda tokens, past: 1,
}


class TextGenerator:
    """Generates text with a decoder-only language model.

    Args:
        model: A folder from ONNX Runtime GenAI's builder or from Optimum; or an `.onnx` or `.kiln`
            file beside its tokenizer; or an address such as `hf://owner/repo/onnx/model_q4.onnx`.
        options: As for `compile`. A `.kiln` file takes only `threads`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(
                f"Expected the path of a folder or a file, not {type(model).__name__}."
            )
        self._folder = ModelFolder.of(os.fspath(model))
        self.model = _open(self._folder.model, options)
        self.end_tokens, self.context_length = self._folder.end_tokens, self._folder.context_length
        # Streams that no call is using, each with the tokens that it has seen.
        self._idle: list[tuple[Stream, list[int]]] = [(stream := self.model.stream(), [])]
        if unknown := [spec.name for spec in stream.inputs if spec.name not in _INPUTS]:
            raise UnsupportedError(
                f"The model takes {unknown[0]!r}, which a text generator cannot make. It knows: "
                f"{', '.join(_INPUTS)}. Pin that input with `values`, or use model.stream()."
            )
        if all(spec.name != _LOGITS for spec in stream.outputs):
            raise UnsupportedError(f"The model has no output {_LOGITS!r}.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        *,
        ignore_eos: bool = False,
    ) -> Iterator[str]:
        """Yields the text that follows `prompt`, piece by piece.

        Args:
            prompt: Text to continue, or chat messages such as `{"role": "user", "content": "Hi"}`.
            max_tokens: Generation also ends at an end token, and when the context is full.
            temperature: 0 takes the likeliest token each time.
            top_k: Samples among so many of the likeliest tokens.
            top_p: Samples among the fewest likeliest tokens that have this share of probability.
            seed: Makes sampling repeatable.
            stop: Strings that end the text, and are not part of it.
            ignore_eos: Goes on past end tokens.
        """
        stops, ids = stop_strings(stop), self.tokenizer.encode(prompt)
        sampler = Sampler(temperature, top_k, top_p, seed)
        tokens = self._start(ids, max_tokens, sampler, ignore_eos)

        def pieces() -> Iterator[str]:
            with closing(tokens):
                yield from until_stop(self.tokenizer.decode(ids, tokens), stops)

        return pieces()

    def generate_ids(
        self,
        ids: Sequence[int],
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        *,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """As `generate`, but yields each token's id at once, up to the one that ends a stop string.

        It needs no tokenizer, except for `stop`.
        """
        given, stops = np.asarray(ids), stop_strings(stop)
        if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 0)):
            raise InputError("`ids` must be one list of token ids: whole numbers, 0 or more.")
        prompt = given.tolist()
        tokens = self._start(
            prompt, max_tokens, Sampler(temperature, top_k, top_p, seed), ignore_eos
        )
        return self.tokenizer.until_stop(prompt, tokens, stops) if stops else tokens

    def _start(
        self, prompt: list[int], max_tokens: int, sampler: Sampler, ignore_eos: bool
    ) -> Generator[int, None, None]:
        """Checks the arguments now, and not when the first token is asked for."""
        count = whole_number("max_tokens", max_tokens, 0)
        if not prompt:
            raise InputError("The prompt is empty. It needs at least one token.")
        if (limit := self.context_length) is not None:
            if len(prompt) >= limit:
                raise InputError(
                    f"The prompt has {len(prompt):,} tokens, which leaves no room in the model's "
                    f"context of {limit:,}. Shorten it."
                )
            count = min(count, limit - len(prompt))
        return self._tokens(prompt, count, sampler, set() if ignore_eos else self.end_tokens)

    def _tokens(
        self, prompt: list[int], count: int, sampler: Sampler, ends: set[int]
    ) -> Generator[int, None, None]:
        stream, seen = self._resume(prompt)
        try:
            waiting = prompt[len(seen) :]
            for _ in range(count):
                for start in range(0, len(waiting), _CHUNK):
                    logits = _logits(stream, chunk := waiting[start : start + _CHUNK], len(seen))
                    seen += chunk
                if (token := sampler(logits)) in ends:
                    return
                yield token
                waiting = [token]
        finally:
            self._idle = [(stream, seen)]

    def _resume(self, prompt: list[int]) -> tuple[Stream, list[int]]:
        """A stream that has seen as much of the prompt as it can, short of the last token."""
        try:
            stream, seen = self._idle.pop()
            pairs = enumerate(zip(seen, prompt[:-1], strict=False))
            kept = next(
                (at for at, (old, new) in pairs if old != new), min(len(seen), len(prompt) - 1)
            )
            stream.truncate(kept)
        except (IndexError, InputError):  # Another call has it, or its state is not all KV cache.
            return self.model.stream(), []
        return stream, seen[:kept]


def _open(location: str, options: dict[str, Any]) -> Model:
    if is_compiled(path := local_path(location) if is_remote(location) else location):
        if extra := sorted(options.keys() - {"threads"}):
            raise InputError(f"{location} is already compiled. Leave out `{extra[0]}`.")
        return load(path, **options)
    options = {"state": "auto", **options}
    with suppress(UnsupportedError):  # Other backends compute all positions.
        return compile(location, **{"last_position": _LOGITS, **options})
    return compile(location, **options)


def _logits(stream: Stream, tokens: Sequence[int], past: int) -> Array:
    feeds = {x.name: np.asarray(_INPUTS[x.name](tokens, past), x.dtype) for x in stream.inputs}
    logits = stream.run(feeds)[_LOGITS]
    return logits.ravel()[-logits.shape[-1] :]
