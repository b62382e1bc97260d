"""Nested tuples, lists and dicts, as a list of leaves and a hashable structure."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from acdc.ir.errors import Error
from acdc.runtime.kernels import Items


def _children(nest: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(nest, dict):
        return sorted(nest.items(), key=lambda item: str(item[0]))
    if isinstance(nest, tuple | list) and not isinstance(nest, Items):
        return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    return None


def named_leaves(nest: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path, as in `batch.images.0`."""
    children = _children(nest)
    if children is None:
        yield name, nest
    for key, child in children or ():
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def leaves(nest: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(nest)]


def structure(
    nest: Any, of_leaf: Callable[[Any], Hashable] = lambda leaf: leaf is None
) -> Hashable:
    children = _children(nest)
    if children is None:
        return of_leaf(nest)
    return type(nest), *[(key, structure(child, of_leaf)) for key, child in children]


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    children = _children(nest)
    if children is None:
        return function(nest)
    made = {key: mapped(function, child) for key, child in children}
    if isinstance(nest, dict):
        return {key: made[key] for key in nest}
    return nest._make(made.values()) if hasattr(nest, "_make") else type(nest)(made.values())


def refilled(nest: Any, new_leaves: Iterable[Any]) -> Any:
    """The same structure, with new leaves in the place of those that are not None."""
    supply = iter(new_leaves)
    return mapped(lambda leaf: None if leaf is None else next(supply), nest)


def present(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves(nest) if leaf is not None]


def leaves_like(pattern: Any, nest: Any) -> list[Any]:
    """What stands in `nest` where `pattern` has its leaves, even if that is a list of numbers."""
    wanted = _children(pattern)
    if wanted is None:
        return [nest]
    given = dict(_children(nest) or ())
    if list(given) != [key for key, _ in wanted]:
        raise Error(f"the signature asks for {pattern!r}, which does not fit {nest!r}.")
    return [leaf for key, child in wanted for leaf in leaves_like(child, given[key])]
