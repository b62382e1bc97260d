"""A misspelt op in a policy would silently match nothing. Say so."""

import difflib
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from acdc.ir import ops, schemas, walk
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.schemas import OpKey
from acdc.passes.config import forms
from acdc.passes.config.options import Options
from acdc.passes.context import Context

_CLOSED_DOMAINS = {"", schemas.ACDC}
"""The domains all of whose ops are known."""


def check_op_names(model: ir.Model, context: Context) -> None:
    if any(_patterns(context.options).values()):
        usage = Usage()
        usage.add(model)
        for warning in usage.check(context.options):
            context.warn(warning)


def _patterns(options: Options) -> dict[str, tuple[str, ...]]:
    return {
        "deny": tuple(forms.parse(entry).op for entry in options.deny),
        "avoid": tuple(forms.parse(entry).op for entry in options.avoid),
        "allow": sum(options.allow_lists, options.allow),
        "strip": options.strip,
        "unordered": options.unordered,
        "effects": tuple(options.effects),
        "attributes": tuple(limit.op for limit in options.attributes),
        "waivers": tuple(op for waiver in options.waivers for op in waiver.op),
    }


class Usage:
    """The ops that some models hold, each with the attributes that they give it."""

    def __init__(self) -> None:
        self._present: dict[OpKey, set[str]] = defaultdict(set)
        self._checked: set[str] = set()

    def add(self, model: ir.Model) -> None:
        for graph in walk.every_graph(model):
            for node in graph:
                self._present[ops.key_of(node)].update(node.attributes)

    def check(self, options: Options) -> Iterator[str]:
        """Raises what is surely misspelt, and yields what may be."""
        for setting, patterns in _patterns(options).items():
            for pattern in patterns:
                if pattern not in self._checked:
                    self._checked.add(pattern)
                    yield from self._check_op(pattern, setting)
        for limit in options.attributes:
            held = [key for key in self._present if ops.matches(limit.op, key)]
            given = {name for key in held for name in self._present[key]}
            if held and not any(map(schemas.history, held)) and limit.attribute not in given:
                hint = did_you_mean(limit.attribute, given)
                yield f"no {limit.op} node has the attribute {limit.attribute!r}.{hint}"

    def _check_op(self, pattern: str, setting: str) -> Iterator[str]:
        known = sorted({*schemas.known_ops(), *self._present})
        if any(ops.matches(pattern, key) for key in known):
            return
        hint, is_closed = _hint(pattern, known), ops.parse(pattern)[0] in _CLOSED_DOMAINS
        message = f"{pattern!r} in {setting} matches no known op, and none of this model."
        if "," in pattern or len(pattern.split()) > 1:
            raise Error(f"{message} Give each op its own flag or list entry.")
        if hint and is_closed:
            raise Error(f"{message}{hint} A custom op is written 'domain::Type'.")
        if hint or is_closed:
            yield message + hint


def _hint(pattern: str, known: list[OpKey]) -> str:
    domain, op_type = ops.parse(pattern)
    if "::" not in pattern:
        if "." in pattern or ":" in pattern:
            return did_you_mean(pattern, map(ops.qualified_name, known))
        return did_you_mean(op_type, (name for _, name in known))
    domains = {key[0] or "ai.onnx" for key in known}
    if (prefix := domain or "ai.onnx") in domains:
        hint = did_you_mean(op_type, (name for home, name in known if home == domain))
        return hint.replace(" '", f" '{prefix}::")
    # A custom domain that this model lacks is no mistake, unless it is very like a known one.
    near = difflib.get_close_matches(domain.lower(), domains, 1, cutoff=0.8)
    return f" Did you mean '{near[0]}::{op_type}'?" if near else ""
