"""Refuses an argument of the wrong type, before it fails somewhere deep."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, SupportsFloat, get_args, get_origin

from acdc.ir.errors import Error

# What passes for each annotation, and its name. NumPy's numbers, for one, are no `int`.
_KINDS: dict[Any, tuple[Any, str]] = {
    bool: (object, "true or false"),
    int: (SupportsFloat, "a whole number"),
    float: (SupportsFloat, "a number"),
    str: (str, "a string"),
    os.PathLike: (os.PathLike, "a path"),
    Callable: (Callable, "a function"),
    Mapping: (Mapping, "a dict"),
    Iterable: (Iterable, "a list"),
    Sequence: (Iterable, "a list"),
}


def check_types(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Raises if a value in `given` does not fit the annotation of its parameter in `function`."""
    for name, parameter in inspect.signature(function).parameters.items():
        value, hint = given[name], parameter.annotation
        if value is None and parameter.default is not parameter.empty:
            continue
        options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        origins = [get_origin(one) or one for one in options if one is not NoneType]
        kinds = [_KINDS.get(origin, (origin, f"a {origin.__name__}")) for origin in origins]
        if not any(isinstance(value, kind) for kind, _ in kinds):
            wanted = " or ".join(dict.fromkeys(text for _, text in kinds))
            raise Error(f"{name} must be {wanted}, not {type(value).__name__}.")
