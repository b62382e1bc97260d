"""The things that effects act on, and how a handle is traced to the one that it names."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import onnx_ir as ir

from acdc.ir import marks, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.variables import is_identity


@dataclass(frozen=True)
class Resource:
    key: Hashable
    label: str = field(compare=False)


ANYTHING = Resource("anything", "any resource")
"""A resource that may alias any other."""
SHARED = Resource("shared", "the shared chain")
"""The resource that orders the effects that name none."""
RANDOM = Resource("random", "random numbers")
BERNOULLI = Resource("bernoulli", "the Bernoulli chain")
"""Chains Bernoulli nodes, since onnxruntime merges equal ones unless one waits for the other."""

Resolver = Callable[[ir.Value], ir.Value | str | None]
_RESOLVERS: list[Resolver] = []


def register_resolver(resolver: Resolver) -> Resolver:
    """Teach acdc where a handle comes from.

    `resolver(value)` returns another value that is the same handle, the resource's name, or None.
    """
    _RESOLVERS.append(resolver)
    return resolver


def named(name: object) -> Resource:
    return Resource(("name", name), repr(name))


def of_variable(variable: ir.Value) -> Resource:
    return Resource(variable, f"variable {variable.name!r}")


class Handles:
    """Traces the handles of one model. A handle that cannot be traced may name any resource."""

    def __init__(self, model: ir.Model) -> None:
        self._main = model.graph
        self._resolved: dict[ir.Value, Resource] = {}

    def resolve(self, handle: ir.Value) -> Resource:
        aliases: dict[ir.Value, None] = {}
        while handle not in self._resolved:
            if handle in aliases:
                raise Error(f"the registered resolvers lead from {handle.name!r} back to itself.")
            aliases[handle] = None
            step = _step(handle)
            if isinstance(step, ir.Value):
                handle = step
            else:
                self._resolved[handle] = self._origin(handle) if step is None else named(step)
        self._resolved.update(dict.fromkeys(aliases, self._resolved[handle]))
        return self._resolved[handle]

    def _origin(self, handle: ir.Value) -> Resource:
        label = f"handle {handle.name!r}"
        node, tensor = handle.producer(), stored_tensor(handle)
        if tensor is not None:  # an op cannot tell equal constants apart
            items = tensor.numpy().ravel().tolist()
            decoded = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in items]
            return Resource(named(decoded[0] if len(decoded) == 1 else tuple(decoded)).key, label)
        if node is None:
            return Resource(handle, label) if handle.graph is self._main else ANYTHING
        if not schemas.history(key_of(node)) and not walk.inputs(node):  # it opens the resource
            settings = sorted(f"{name}={a.value!r}" for name, a in node.attributes.items())
            return Resource((key_of(node), *settings), label)
        return ANYTHING


def _step(handle: ir.Value) -> ir.Value | str | None:
    node = handle.producer()
    if node is not None and (is_identity(node) or marks.role(node) == marks.Role.GATE):
        return node.inputs[0]
    answers = (resolver(handle) for resolver in _RESOLVERS)
    return next((answer for answer in answers if answer not in (None, handle)), None)
