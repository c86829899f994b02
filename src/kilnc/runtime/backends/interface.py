"""The interface of a backend. `docs/backends.md` shows how to write one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import onnx

ANY = "*"

# Maps inputs by name to outputs in order, which the caller then owns. Must be thread-safe.
Runner: TypeAlias = Callable[[Mapping[str, Any]], Sequence[Any]]


@dataclass(frozen=True)
class Site:
    """A node in its model. Types are empty where they are unknown or the tensor is left out."""

    node: onnx.NodeProto
    operator: str  # With its domain in front, unless that is the standard one.
    opset: int
    inputs: Sequence[onnx.TypeProto]
    outputs: Sequence[onnx.TypeProto]
    refusal: str = ""  # Why kilnc cannot compile the node, if it cannot.

    def uses_only(self, element_types: Container[int]) -> bool:
        known = (kind for kind in (*self.inputs, *self.outputs) if kind.WhichOneof("value"))
        return all(kind.tensor_type.elem_type in element_types for kind in known)


@dataclass(frozen=True)
class Pattern:
    """A chain of operators, each of which reads the one before it."""

    operators: Sequence[str] | str
    when: Callable[..., bool] = lambda *_: True  # Receives a `Site` for each operator.

    @property
    def chain(self) -> Sequence[str]:
        return [self.operators] if isinstance(self.operators, str) else self.operators


@dataclass(frozen=True)
class Settings:
    threads: int
    precision: str = "f32"
    target: str = "host"
    winners: Mapping[str, str] = field(default_factory=dict, repr=False)  # From tuning.
    planned_threads: int = field(default=0, repr=False)  # If schedules are for more than `threads`.

    @property
    def wants_gpu(self) -> bool:
        """Whether the target is a real GPU, not the emulated one."""
        return self.target.startswith("cuda") and "emulated" not in self.target


class Backend(ABC):
    """Register a subclass as an entry point of the group `kilnc.backends`, which gives its name."""

    name: str
    package: str = ""  # The package that the backend needs, if any.
    version: str = ""  # Part of the key of cached measurements. By default the package's version.
    # Whether the matches at the two ends of an edge may share a region. None means always.
    combines: Callable[[Site, Site], bool] | None = None

    @abstractmethod
    def patterns(self) -> Sequence[Pattern]:
        """What the backend expects to be able to run. `load` may still refuse a region."""

    @abstractmethod
    def load(self, model: onnx.ModelProto, settings: Settings) -> Runner:
        """Prepare a region for running. Raise any exception to refuse it."""

    def output_types(self, model: onnx.ModelProto) -> Sequence[onnx.TypeProto]:
        """Infer the output types of a model whose only node is a custom operator."""
        return []

    def rest(self) -> None:  # noqa: B027
        """Another backend runs next, so this one's threads should stop spinning."""
