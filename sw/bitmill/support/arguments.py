"""Checking what users pass to public functions against the functions' own annotations.

pydantic's `validate_call` does not serve. When strict, it refuses NumPy's integers and a list for a
tuple. When lax, it takes "3" for a number and a set for a size, and passes on converted copies.
"""

import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np

from bitmill.errors import BitmillError

P = ParamSpec("P")
R = TypeVar("R")

_ALIKE: dict[Any, Any] = {
    bool: (numbers.Integral, np.bool_),
    int: numbers.Integral,
    float: numbers.Real,
    Path: os.PathLike,
    Sequence: (Sequence, np.ndarray),
    tuple: (tuple, list),
}
"""What will do in place of an annotated type. A set is no sequence: its order is by chance."""

_WAYS_OUT = {
    "Model": "Load one with bitmill.load(path), or make one with bitmill.convert.",
    "Engine": "Make one with bitmill.cpu.Engine(model).",
    "Preprocessing": "Write bitmill.Preprocessing(mean=..., std=...).",
    "Dataset": "Give arrays as (x, y).",
}


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Refuse an argument of the wrong type by its name, before it fails somewhere deep inside."""
    signature = inspect.signature(function)
    hints = functools.cache(lambda: typing.get_type_hints(function))

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError:
            given = {}  # the call itself says this better
        for name, value in given.items():
            if not _conforms(value, hint := hints().get(name, Any)):
                raise _refusal(function, name, value, hint)
        return function(*arguments, **keywords)

    return call


def _choices(hint: Any) -> tuple[Any, ...]:
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if union else (hint,)


def _conforms(value: Any, hint: Any) -> bool:
    return any(_is(value, choice) for choice in _choices(hint))


def _is(value: Any, hint: Any) -> bool:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Literal:
        return isinstance(value, str | int) and value in parts
    foreign = getattr(kind, "_is_protocol", False) and not kind.__module__.startswith("bitmill")
    if kind is Any or not isinstance(kind, type) or foreign:
        return True  # such as ArrayLike, which has checks of its own
    if not isinstance(value, _ALIKE.get(kind, kind)):
        return False
    if kind is Mapping:
        return all(_conforms(key, parts[0]) for key in value)
    if kind is tuple and ... not in parts:
        return len(value) == len(parts) and all(map(_conforms, value, parts))
    if kind in (tuple, Sequence, Collection, Iterable) and isinstance(value, Collection):
        return not isinstance(value, str | bytes) and all(_conforms(x, parts[0]) for x in value)
    return True


def _spelt(hint: Any) -> str:
    """Spell an annotation without the modules of its classes."""
    if len(choices := _choices(hint)) > 1:
        return " or ".join(map(_spelt, choices))
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Literal:
        return " or ".join(map(repr, parts))
    name = "None" if kind is types.NoneType else getattr(kind, "__name__", "...")
    return f"{name}[{', '.join(map(_spelt, parts))}]" if parts and kind is not Callable else name


def _refusal(function: Callable[..., Any], name: str, value: Any, hint: Any) -> BitmillError:
    wanted, given = _spelt(hint), type(value).__name__
    if isinstance(value, type):
        given = f"the class {value.__name__} itself"
    elif isinstance(value, str | numbers.Number):
        given = f"the {given} {value!r}"
    elif isinstance(value, list | tuple) and value:
        given += f" of {len(value)} {' and '.join(sorted({type(x).__name__ for x in value}))}"
    advice = "".join(f" {way}" for kind, way in _WAYS_OUT.items() if kind in wanted)
    if _conforms([value], hint):
        advice = " Put it in a list."
    caller = function.__qualname__.removesuffix(".__init__")
    return BitmillError(f"{caller} takes {wanted} as '{name}', and was given {given}.{advice}")
