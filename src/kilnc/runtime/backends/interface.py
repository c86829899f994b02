"""What a backend is. `docs/backends.md` shows how to write one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import onnx

ANY = "*"

# From inputs by name to outputs in order, which the caller keeps. Threads may call it at once.
Runner: TypeAlias = Callable[[Mapping[str, Any]], Sequence[Any]]


@dataclass(frozen=True)
class Site:
    """A node in its model. Types are empty where they are unknown or the tensor is left out."""

    node: onnx.NodeProto
    operator: str  # With its domain in front, unless that is the standard one.
    opset: int
    inputs: Sequence[onnx.TypeProto]
    outputs: Sequence[onnx.TypeProto]
    refusal: str = ""  # Why kilnc cannot compile it, if it cannot.


@dataclass(frozen=True)
class Pattern:
    """A chain of operators, each of which reads the one before it."""

    operators: Sequence[str] | str
    when: Callable[..., bool] = lambda *_: True  # Given a `Site` for each.

    @property
    def chain(self) -> Sequence[str]:
        return [self.operators] if isinstance(self.operators, str) else self.operators


@dataclass(frozen=True)
class Settings:
    threads: int
    precision: str = "f32"
    target: str = "host"
    winners: Mapping[str, str] = field(default_factory=dict, repr=False)  # From tuning.

    @property
    def wants_gpu(self) -> bool:
        """A real one."""
        return self.target.startswith("cuda") and "emulated" not in self.target


class Backend(ABC):
    """Register a subclass as an entry point of the group `kilnc.backends`, which gives its name."""

    name: str
    package: str = ""  # What to install, if it needs more than itself.
    version: str = ""  # Measurements are kept by this. By default that of its package.
    # Whether the matches on both sides of an edge may be one region. None: any matches may.
    combines: Callable[[Site, Site], bool] | None = None

    @abstractmethod
    def patterns(self) -> Sequence[Pattern]:
        """What it expects to be able to run. `load` has the last word."""

    @abstractmethod
    def load(self, model: onnx.ModelProto, settings: Settings) -> Runner:
        """Raises whatever it likes if it cannot."""

    def output_types(self, model: onnx.ModelProto) -> Sequence[onnx.TypeProto]:
        """For a model of one node of its own, of which ONNX knows nothing."""
        return []

    def rest(self) -> None:  # noqa: B027
        """Another backend runs next, so its threads should stop spinning."""
