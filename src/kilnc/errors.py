"""Everything a user can get wrong is reported as a `KilnError`."""


class KilnError(Exception):
    """The base of every error that a model, an input, a file or an argument can cause."""


class ModelError(KilnError):
    """The model cannot be read, or is not a valid model."""


class UnsupportedError(KilnError):
    """The model or option is valid, but kilnc has no way to compile it."""


class InputError(KilnError):
    """The arrays given to a compiled model do not fit it. The model remains usable."""


class ArtifactError(KilnError):
    """A `.kiln` file cannot be written, or cannot be loaded on this machine."""


class ExpressionError(KilnError):
    """A tensor expression is malformed: its types, ranks or sizes do not fit together."""


class ScheduleError(KilnError):
    """A schedule step is illegal for the kernel it is applied to."""


class KilnWarning(UserWarning):
    """The result is right, but it was not made in the way that was asked for."""
