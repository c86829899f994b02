"""The released interface still works: names, parameters, members, commands and flags.

Additions pass. To pin them at a release:

    python -m tests.api.test_public_interface > tests/stored/public_interface.txt
"""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import typer

import kilnc
from kilnc.tools.cli import app
from tests.support.processes import python

STORED = Path(__file__).parents[1] / "stored" / "public_interface.txt"
MODULES = ("kilnc", "kilnc.te", "kilnc.tuning")


def is_own(value):
    return str(getattr(value, "__module__", "")).startswith("kilnc")


def parameters_of(function):
    """As in a `def`, with a bare `=` for a default. Empty if `function` is not kilnc's own."""
    if not (inspect.isroutine(function) and callable(function) and is_own(function)):
        return []
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            words.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            words.append("**kwargs")
        elif name not in ("self", "cls") and not name.startswith("_"):
            if parameter.kind is parameter.KEYWORD_ONLY and not {"*", "*args"} & set(words):
                words.append("*")
            words.append(name + "=" * (parameter.default is not parameter.empty))
    return words


def members_of(cls):
    """Public methods, properties, fields, and the attributes that methods assign."""
    names = set(getattr(cls, "__members__", ()))
    for base in cls.__mro__:
        if is_own(base):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
                if method.__code__.co_filename.endswith(".py"):  # Not generated.
                    targets = re.findall(r"^ +(self\..*?) = ", inspect.getsource(method), re.M)
                    names |= set(re.findall(r"self\.(\w+)", " ".join(targets)))
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def describe_object(path, value):
    if inspect.isclass(value):
        yield path, parameters_of(value.__init__)
        for name in members_of(value):
            yield f"{path}.{name}", parameters_of(getattr(value, name, None))
        return
    yield path, parameters_of(value)
    if inspect.ismodule(value) and (path in MODULES or value is kilnc.steps):
        for name in sorted(value.__all__):
            yield from describe_object(f"{path}.{name}", getattr(value, name))


def describe_command(path, command):
    """Arguments are written as positional parameters, and flags as keyword-only ones."""
    arguments, flags = [], []
    for parameter in command.params:
        words = arguments if parameter.param_type_name == "argument" else flags
        names = (*parameter.opts, *parameter.secondary_opts)
        words += [name + "=" * (not parameter.required) for name in names]
    yield path, [*arguments, "*", *flags] if flags else arguments
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


@cache
def current_interface():
    commands = describe_command("$ kilnc", typer.main.get_command(app))
    return dict(describe_object("kilnc", kilnc)) | dict(commands)


def breaks_callers(released, current):
    """Whether some call that fits the `released` parameters does not fit the `current` ones."""

    def positional(words):
        end = next((at for at, word in enumerate(words) if word.startswith("*")), None)
        return [word.rstrip("=") for word in words[:end]]

    kept = all(word in current or f"{word}=" in current for word in released if word != "*")
    required = {word for word in current if not word.endswith("=") and not word.startswith("*")}
    old, new = positional(released), positional(current)
    in_order = old == (new if "*args" in released else new[: len(old)])
    return not (kept and in_order and required <= set(released))


def test_nothing_released_is_removed_renamed_or_reordered():
    current, broken = current_interface(), []
    for line in STORED.read_text("utf-8").splitlines():
        name, _, released = line.partition(": ")
        if name not in current:
            broken.append(f"{name} is gone")
        elif breaks_callers(released.split(), current[name]):
            broken.append(f"{name} took ({released}) and takes ({' '.join(current[name])})")
    assert "kilnc.compile: " in STORED.read_text("utf-8"), "the stored list is empty"
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("current", "is_broken"),
    [
        ("a b= * c=", False),
        ("a= b= d= c= * e=", False),
        ("a * c=", True),
        ("a b=", True),
        ("a x= * c=", True),
        ("a d= b= * c=", True),
        ("a * b= c=", True),
        ("a b * c=", True),
        ("a b= * c= d", True),
    ],
)
def test_only_compatible_changes_of_parameters_pass(current, is_broken):
    assert breaks_callers(["a", "b=", "*", "c="], current.split()) == is_broken


@pytest.mark.parametrize(
    "code",
    [
        "import kilnc.te; kilnc.te.compute",
        "import kilnc.tuning; kilnc.tuning.tune_kernel",
        "from kilnc import steps, te; steps.Split, te.compute",
        "from kilnc.errors import KilnError",
    ],
)
def test_a_documented_import_works_first_in_a_new_process(code):
    assert python(f"{code}; print('imported')") == "imported"


if __name__ == "__main__":
    for name, words in current_interface().items():
        print(f"{name}: {' '.join(words)}" if words else name)
