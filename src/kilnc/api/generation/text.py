"""Between text and tokens: the tokenizer, the chat template, and the caller's stop strings."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NoReturn

from kilnc.api.generation.folders import ModelFolder
from kilnc.base.errors import InputError, ModelError, UnsupportedError, brief

Prompt = str | Sequence[Mapping[str, Any]]


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UnsupportedError("Text needs an extra: pip install 'kilnc[generate]'") from None


class Tokenizer:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder, library = folder, _extra("tokenizers")
        if (definition := folder.text("tokenizer.json")) is None:
            raise ModelError(f"Found no tokenizer.json beside {folder.model}. Put it there.")
        try:
            self._tokenizer = library.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises no class of its own.
            raise ModelError(
                f"Cannot read the tokenizer of {folder.model}: {brief(error)}"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @cached_property
    def chat_template(self) -> str | None:
        settings = self._folder.settings("tokenizer_config.json")
        given = self._folder.text("chat_template.jinja") or settings.get("chat_template")
        if isinstance(given, list):
            return {x["name"]: x["template"] for x in given}.get("default")
        return given

    def encode(self, prompt: Prompt) -> list[int]:
        is_plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        try:  # A template writes the special tokens itself.
            return list(self._tokenizer.encode(text, add_special_tokens=is_plain).ids)
        except Exception as error:
            raise InputError(f"Cannot tokenize the prompt: {brief(error)}") from None

    def decode(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Whole characters. The prompt tells whether the first word has a space before it."""
        return filter(None, map(self._decoder(prompt), tokens))

    def until_stop(
        self, prompt: Sequence[int], tokens: Iterable[int], stops: Sequence[str]
    ) -> Iterator[int]:
        """`tokens`, up to the one that completes a stop string."""
        text, decode = "", self._decoder(prompt)
        for token in tokens:
            yield token
            text += decode(token) or ""
            if any(stop in text for stop in stops):
                return

    def _decoder(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        stream = _extra("tokenizers.decoders").DecodeStream(list(prompt), skip_special_tokens=True)
        return partial(stream.step, self._tokenizer)

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not isinstance(messages, list | tuple) or not all(
            isinstance(x, Mapping) and "role" in x for x in messages
        ):
            raise InputError(
                "A prompt is text, or a list of messages like {'role': 'user', 'content': 'Hello'}."
            )
        if self.chat_template is None:
            raise InputError(f"{self._folder.model} has no chat template. Give the prompt as text.")
        # The template comes with the model, and so is not trusted. The rest is as in transformers.
        environment = _extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        names: dict[str, Any] = {
            "raise_exception": _refuse,
            "strftime_now": datetime.now().strftime,
        }
        names |= {name: text for name, text in self._folder.special_tokens.items() if text}
        try:
            template = environment.from_string(self.chat_template)
            return str(template.render(names, messages=messages, add_generation_prompt=True))
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"The chat template fails on these messages: {brief(error)}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if stop is not None and not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"`stop` must hold strings that are not empty, not {stop!r}.")
    return [text for text in stops if text]


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(x.startswith(held[at:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
