"""Finding a model's file, which may be on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import Any

from kilnc.base.errors import ModelError, brief

HUB = "hf://"


def is_remote(location: str) -> bool:
    return location.lower().startswith(HUB)


def repository_of(address: str) -> str:
    return _parse(HUB + address[len(HUB) :])[0]


def local_path(location: str) -> Path:
    return download(location) if is_remote(location) else Path(location).expanduser()


def download(address: str, sibling: PurePosixPath | None = None) -> Path:
    """The file at `address`, or the one at a path from its folder."""
    from huggingface_hub import hf_hub_download  # Slow to import, and seldom needed.

    form = f"{address} should have the form {HUB}owner/repository/file.onnx."
    try:
        repository, kind, revision, file = _parse(HUB + address[len(HUB) :])
    except (NotImplementedError, OSError, ValueError) as error:
        raise ModelError(f"{form} {brief(error)}") from None
    if kind == "bucket" or not file:
        raise ModelError(form)
    file = str(PurePosixPath(file).parent / sibling) if sibling else file
    try:
        return Path(hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        subject = f"{file}, the weights of {address}" if sibling else address
        raise ModelError(f"Cannot download {subject}: {brief(error)}") from None


def _parse(address: str) -> tuple[str, str, str | None, str]:
    """Optimum holds the hub's library at a version whose only parser asks the server."""
    import huggingface_hub

    if hasattr(huggingface_hub, "parse_hf_uri"):
        uri = huggingface_hub.parse_hf_uri(address)
        return uri.id, uri.type, uri.revision, uri.path_in_repo
    found: Any = huggingface_hub.HfFileSystem().resolve_path(address.replace("//models/", "//", 1))
    return found.repo_id, found.repo_type, found.revision, found.path_in_repo
