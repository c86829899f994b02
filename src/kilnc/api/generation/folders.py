"""A language model's files, as ONNX Runtime GenAI, Optimum and the hub lay them out."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kilnc.base.errors import ModelError, brief
from kilnc.base.hub import download, is_remote

_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "model.kiln")


@dataclass(frozen=True)
class ModelFolder:
    model: str  # A path or an hf:// address.

    @staticmethod
    def of(location: str) -> ModelFolder:
        path = Path(location).expanduser()
        if is_remote(location) or not path.is_dir():
            return ModelFolder(location if is_remote(location) else str(path))
        settings = ModelFolder(str(path / "model.onnx")).settings("genai_config.json")
        named = settings.get("model", {}).get("decoder", {}).get("filename")
        found = sorted(x for y in ("*.onnx", "onnx/*.onnx", "*.kiln") for x in path.glob(y))
        for name in (named, *_USUAL_NAMES):
            if usual := [x for x in found if x.name == name]:
                return ModelFolder(str(usual[0]))
        if len(found) == 1:
            return ModelFolder(str(found[0]))
        names = ", ".join(str(x.relative_to(path)) for x in found)
        raise ModelError(
            f"{path} has several models. Give the path of one: {names}."
            if found
            else f"{path} has no .onnx or .kiln file. Export the model to ONNX first."
        )

    def text(self, name: str) -> str | None:
        """Of a file beside the model, or beside the `onnx` folder that the model is in."""
        if (path := _find(self.model, name)) is None:
            return None
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"Cannot read {path}: {brief(error)}") from None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            settings = json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise ModelError(f"The {name} of {self.model} is not JSON: {error}.") from None
        if not isinstance(settings, dict):
            raise ModelError(f"The {name} of {self.model} must hold a JSON object.")
        return settings

    @property
    def end_tokens(self) -> set[int]:
        given = [
            x["eos_token_id"] for x in self._model_settings if x.get("eos_token_id") is not None
        ]
        if not given and (named := self.special_tokens.get("eos_token")):
            added = self.settings("tokenizer.json").get("added_tokens", ())
            return {token["id"] for token in added if token["content"] == named}
        return {token for x in given for token in (x if isinstance(x, list) else [x])}

    @property
    def special_tokens(self) -> dict[str, str | None]:
        """Their texts, under names such as `eos_token`."""
        given = self.settings("tokenizer_config.json").items()
        tokens = {name: token for name, token in given if name.endswith("_token")}
        return {name: x.get("content") if isinstance(x, dict) else x for name, x in tokens.items()}

    @property
    def context_length(self) -> int | None:
        names = ("context_length", "max_position_embeddings", "n_positions")
        return next(
            (int(x[name]) for x in self._model_settings for name in names if x.get(name)), None
        )

    @cached_property
    def _model_settings(self) -> list[dict[str, Any]]:
        genai = self.settings("genai_config.json").get("model", {})
        return [genai, self.settings("generation_config.json"), self.settings("config.json")]


def _find(model: str, name: str) -> Path | None:
    if is_remote(model):
        return _downloaded(model.rpartition("/")[0], name)
    folder = Path(model).absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((x / name for x in folders if (x / name).is_file()), None)


def _downloaded(folder: str, name: str) -> Path | None:
    for place in dict.fromkeys([folder.removesuffix("/onnx"), folder]):
        with suppress(ModelError):  # Each of these files is optional.
            return download(f"{place}/{name}")
    return None
