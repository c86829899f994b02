"""Everything a user can get wrong is reported as a `KilnError`."""

import difflib
from collections.abc import Iterable
from typing import Any

_MAX_LISTED = 12


class KilnError(Exception):
    """The base of every error that a model, an input, a file or an argument can cause."""


class ModelError(KilnError):
    """The model cannot be read, or is not a valid model."""


class UnsupportedError(KilnError):
    """The model or option is valid, but kilnc has no way to compile it."""


class InputError(KilnError):
    """The arrays given to a compiled model do not fit it. The model remains usable."""


class CancelledError(KilnError):
    """A call was stopped by `RunOptions.terminate`. The model remains usable."""


class ArtifactError(KilnError):
    """A `.kiln` file cannot be written, or cannot be loaded on this machine."""


class ExpressionError(KilnError):
    """A tensor expression is malformed: its types, ranks or sizes do not fit together."""


class ScheduleError(KilnError):
    """A schedule step is illegal for the kernel it is applied to."""


class ConfigurationError(KilnError):
    """A compression strategy, a plan or an option is malformed, or does not fit the model."""


class BudgetError(KilnError):
    """An accuracy budget cannot be met. `result` is the best attempt."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class RecordsError(KilnError):
    """A tuning database or an exported file of it cannot be used. It is left as it was."""


class TuningError(KilnError):
    """Tuning cannot go on: an option is wrong, or there is nowhere to measure."""


class BackendError(UnsupportedError):
    """A backend is unknown, is not installed, or cannot load its region."""


class DeviceError(KilnError):
    """There is no driver or no GPU, its memory has run out, or a kernel has failed on it."""


class PartitionError(KilnError):
    """An estimator is unknown, raises, or answers with something other than a cost."""


class InternalError(KilnError):
    """A bug in the compiler: no model should cause this."""


class KilnWarning(UserWarning):
    """The result is right, but it was not made in the way that was asked for."""


def brief(error: BaseException) -> str:
    """Another program's message, on one line."""
    return " ".join(str(error).split()[:60]) or type(error).__name__


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name closest to a misspelt one."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower, 1, cutoff)
    return by_lower[close[0]] if close else None


def unknown(noun: str, name: object, known: Iterable[str]) -> str:
    """A message with the nearest valid name, or with all of them if none is near."""
    options = list(dict.fromkeys(known))
    close = nearest(name, options, 0.6 if len(options) <= _MAX_LISTED else 0)
    hint = f"Did you mean {close!r}?" if close else f"Choose from: {', '.join(options)}."
    return f"Unknown {noun} {name!r}. {hint if options else 'There are none.'}"
