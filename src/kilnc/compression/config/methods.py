"""The tools, and the registry of methods that strategies can name: built-in or the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pydantic

from kilnc.base.errors import ConfigurationError, KilnError, unknown

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Method:
    """A function that takes its stage's arguments by position, and a strategy's by keyword."""

    name: str
    stages: tuple[str, ...]
    function: Callable[..., Any] | None = None  # None for `skip`.

    def validate(self, arguments: Mapping[str, Any], positional: int) -> dict[str, Any]:
        """Checks the keyword `arguments`, and converts them to their annotated types."""
        parameters = inspect.signature(self.function or (lambda: None)).parameters.values()
        named = {p.name: p for p in list(parameters)[positional:] if p.kind != p.VAR_KEYWORD}
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        for name in arguments:
            if name not in named and not takes_any:
                raise ConfigurationError(unknown(f"argument of {self.name!r}", name, named))
        for name, parameter in named.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise ConfigurationError(f"The method {self.name!r} needs the argument {name!r}.")
        return {name: self._converted(name, value) for name, value in arguments.items()}

    def _converted(self, name: str, value: Any) -> Any:
        try:
            annotation = inspect.get_annotations(self.function, eval_str=True).get(name, Any)  # type: ignore[arg-type]
            return pydantic.TypeAdapter(annotation).validate_python(value)
        except (NameError, TypeError, pydantic.PydanticUserError):
            return value  # A user's annotation may be beyond pydantic.
        except pydantic.ValidationError as error:
            raise ConfigurationError(
                f"The {name} of {self.name!r} cannot be {value!r}. {error.errors()[0]['msg']}."
            ) from None


@dataclass(frozen=True)
class Tool:
    name: str
    stages: Mapping[str, int]  # The number of positional arguments of each stage's methods.
    default_stage: str
    aliases: Mapping[str, str] = field(default_factory=dict)  # MSC's names for stages and methods.
    methods: dict[tuple[str, str], Method] = field(default_factory=dict)  # By style and name.

    def stage(self, name: str) -> str:
        stage = self.aliases.get(name.lower(), name.lower())
        if stage not in (*self.stages, "default"):
            raise ConfigurationError(unknown("stage", name, [*self.stages, "default"]))
        return stage

    def knows(self, name: object) -> bool:
        try:
            return bool(self.method(str(name)))
        except ConfigurationError:
            return False

    def method(self, name: str) -> Method:
        """`name`, or `style.name`. A method that the style lacks is the default style's."""
        style, _, bare = name.lower().rpartition(".")
        styles = sorted({"default", *(style for style, _ in self.methods)})
        if style and style not in styles:
            raise ConfigurationError(unknown("style", style, styles))
        for key in (style, bare), ("default", bare), ("default", self.aliases.get(bare, "")):
            if key in self.methods:
                return self.methods[key]
        if self.aliases.get(bare, bare) == "skip":
            return Method("skip", tuple(self.stages))
        known = ["skip", *(method.name for method in self.methods.values())]
        raise ConfigurationError(unknown("method", name, known))


QUANTIZER = Tool(
    "quantizer",
    {"smooth": 2, "calibrate": 1, "quantize": 0, "correct": 1, "score": 2, "narrow": 0},
    "calibrate",
    {
        "gather": "calibrate",
        "float": "skip",
        "gather_maxmin": "minmax",
        "calibrate_maxmin": "minmax",
        "gather_max_per_channel": "minmax",
        "gather_kl_divergence": "kl",
        "calibrate_kl_divergence": "kl",
        "quantize_normal": "static",
        "dequantize_normal": "skip",
    },
)
TRACKER = Tool("tracker", {"track": 2}, "track", {"save_compared": "relative_error"})
PRUNER = Tool("pruner", {"prune": 0, "rank": 1, "refit": 0}, "rank")
DISTILLER = Tool(
    "distiller", {"distill": 2}, "distill", {"lp": "loss_lp_norm", "kl": "loss_kl_divergence"}
)
TOOLS = {tool.name: tool for tool in (QUANTIZER, PRUNER, DISTILLER, TRACKER)}
_VERBS = {"quantize": "quantizer", "prune": "pruner", "distill": "distiller", "track": "tracker"}


def find_tool(name: str) -> Tool:
    lower = str(name).lower()
    if (tool := TOOLS.get(_VERBS.get(lower, lower))) is None:
        raise ConfigurationError(unknown("tool", name, TOOLS))
    return tool


def register_method(
    tool: str, name: str, style: str = "default", stage: str | None = None
) -> Callable[[Function], Function]:
    """A decorator that lets strategies call a function `name`, or `style.name`.

    Args:
        tool: `"quantizer"`, `"pruner"`, `"distiller"` or `"tracker"`.
        name: Registering a name again replaces its function.
        style: A namespace. Methods that it lacks are taken from the default style.
        stage: The stage that calls the function. The quantizer's default is `calibrate`, whose
            methods take a tensor's `Distribution` and return the lowest and highest values to keep.
    """
    owner = find_tool(tool)
    served = owner.stage(stage or "default").replace("default", owner.default_stage)
    if not all(isinstance(part, str) and part and "." not in part for part in (name, style)):
        raise ConfigurationError(
            f"The name {name!r} and style {style!r} must be strings with no dot."
        )
    title = name if style == "default" else f"{style}.{name}"

    def register(function: Function) -> Function:
        try:
            inspect.signature(function).bind_partial(*[None] * owner.stages[served])
        except (TypeError, ValueError):
            raise KilnError(
                f"The method {title!r} must be a function that takes {owner.stages[served]} "
                f"positional arguments, like every method of the stage {served!r}."
            ) from None
        owner.methods[style.lower(), name.lower()] = Method(title, (served,), function)
        return function

    return register
