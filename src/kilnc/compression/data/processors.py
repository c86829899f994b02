"""Processors turn images, sounds or texts into feeds: Hugging Face's, or the user's function."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kilnc.base.errors import InputError, KilnError, brief
from kilnc.base.hub import is_remote, repository_of
from kilnc.compression.data.dataset import Dataset, Item, Kind, require
from kilnc.compression.data.signature import Signature

# A Hugging Face repository or folder, or a function from one sample to its feeds.
ProcessorSource: TypeAlias = str | os.PathLike[str] | Callable[[Any], Any]

_MAX_TOKENS = 512
_LOADERS = {"image": "AutoImageProcessor", "sound": "AutoFeatureExtractor", "text": "AutoTokenizer"}


def open_processor(given: ProcessorSource | None, kind: Kind, signature: Signature) -> Processor:
    if callable(given):
        return _Function(signature, given)
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"A processor is a repository, a folder or a function, not {given!r}.")
    location = str(Path(given or _beside_the_model(kind, signature)).expanduser())
    if kind != "text":
        return _Pretrained(signature, location, kind)
    return _Tokenizer(signature, location, kind)


def _beside_the_model(kind: Kind, signature: Signature) -> str | Path:
    """The model's repository, its folder, or the folder above, as in the hub's layout."""
    source, pattern = signature.source, "tokenizer*" if kind == "text" else "*processor_config.json"
    if source and is_remote(source.label):
        return repository_of(source.label)
    for folder in source.path.absolute().parents[:2] if source and source.path else ():
        if any(folder.glob(pattern)):
            return folder
    raise InputError(
        f"Found no {pattern} beside the model. Set `processor` to a Hugging Face repository or "
        f"folder, or to a function that turns one {kind} into feeds."
    )


class Processor:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def arranged(self, dataset: Dataset) -> Dataset:
        return dataset

    def class_names(self) -> dict[str, int]:
        """In lower case."""
        return {}

    def process(self, contents: Sequence[Any]) -> Mapping[str, Any]:
        raise NotImplementedError

    def feeds(self, contents: Sequence[Any], name: str) -> Mapping[str, Any]:
        try:
            return self.process(contents)
        except Exception as error:  # It is the user's code, or another library's.
            cause = brief(error) if isinstance(error, KilnError) else brief(Exception(repr(error)))
            raise InputError(f"The processor fails on {name}: {cause}") from error

    def _for_inputs(self, result: Any) -> dict[str, Any]:
        """Drops what the model does not take. Its only input takes the first array by any name."""
        arrays, inputs = (
            result if isinstance(result, Mapping) else {"": result},
            self.signature.types,
        )
        if len(inputs) == 1 and arrays and inputs.keys().isdisjoint(arrays):
            return dict(zip(inputs, arrays.values(), strict=False))
        return {
            name: arrays[name]
            for name in arrays
            if name in inputs or not inputs.keys() <= {*arrays}
        }


class _Function(Processor):
    def __init__(self, signature: Signature, function: Callable[[Any], Any]) -> None:
        super().__init__(signature)
        self._function = function

    def process(self, contents: Sequence[Any]) -> Mapping[str, Any]:
        parts = [self._for_inputs(self._function(content)) for content in contents]
        return {name: self._joined(name, [part[name] for part in parts]) for name in parts[0]}

    def _joined(self, name: str, parts: list[Any]) -> Any:
        """The function may leave out the batch's axis."""
        shape = self.signature.shapes.get(name)
        if shape and np.ndim(parts[0]) == len(shape) - 1:
            return np.stack(parts)
        return np.concatenate(parts) if parts[1:] and np.ndim(parts[0]) else parts[0]


class _Pretrained(Processor):
    def __init__(self, signature: Signature, location: str, kind: Kind) -> None:
        super().__init__(signature)
        self._location, self._kind, self._library = location, kind, require("transformers")
        try:
            loader = getattr(self._library, _LOADERS[kind])
            self._processor = loader.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # The library raises no class of its own.
            raise InputError(f"{location} has no processor for {kind}: {brief(error)}") from None

    def class_names(self) -> dict[str, int]:
        """A class of ImageNet has several names, such as "tench, Tinca tinca"."""
        labels = {}
        with suppress(OSError):
            configuration, _ = self._library.PreTrainedConfig.get_config_dict(self._location)
            labels = configuration.get("id2label", {})
        names = (
            (x, int(number)) for number, all in labels.items() for x in (*all.split(", "), all)
        )
        return {name.casefold(): number for name, number in names}

    def process(self, contents: Sequence[Any]) -> Mapping[str, Any]:
        if self._kind == "image":
            return self._for_inputs(self._processor(list(contents), return_tensors="np"))
        rate, resample = self._processor.sampling_rate, require("soxr").resample
        waves = [resample(sound.samples, sound.rate, rate) for sound in contents]
        return self._for_inputs(self._processor(waves, sampling_rate=rate, return_tensors="np"))


class _Tokenizer(_Pretrained):
    @cached_property
    def _state(self) -> Mapping[str, Any]:
        return self.signature.empty_state()

    def arranged(self, dataset: Dataset) -> Dataset:
        """A decoder with a KV cache gets windows of the whole text, not its lines."""
        return Dataset("text", partial(self._windows, dataset)) if self._state else dataset

    def _windows(self, dataset: Dataset) -> Iterator[Item]:
        """A short last window counts only if it is the only one, so that all have one shape."""
        encode = partial(self._processor.encode, verbose=False)
        start, waiting, name, is_first = encode("")[:1], list[int](), "", True
        for item in dataset.items():
            text, name = item.open(), item.name
            lines = [text] if isinstance(text, str) else text
            waiting += encode("\n".join([*lines, ""]), add_special_tokens=False)
            while len(start + waiting) >= _MAX_TOKENS:
                yield Item(name, (start + waiting)[:_MAX_TOKENS].copy)
                waiting, is_first = waiting[_MAX_TOKENS - len(start) :], False
        if is_first and waiting:
            yield Item(name, (start + waiting).copy)

    def process(self, contents: Sequence[Any]) -> Mapping[str, Any]:
        if self._state:
            ids = np.array(contents)
            tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        else:
            length = self.signature.extent("input_ids", 1)
            tokens = self._processor(
                list(contents),
                max_length=length or min(self._processor.model_max_length, _MAX_TOKENS),
                truncation=True,
                padding="max_length" if length else len(contents) > 1,
                return_attention_mask=True,
                return_token_type_ids=True,
                return_tensors="np",
            )
        positions = np.maximum(tokens["attention_mask"].cumsum(1) - 1, 0)
        return self._for_inputs({**tokens, "position_ids": positions, **self._state})
