"""Replaces an op by a decomposition, and what that brings in by further ones."""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from acdc.ir import edits, ops, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.errors import Error
from acdc.passes.decompositions import qdq
from acdc.passes.decompositions.search import DeadEnd, IsUnwanted, Rules, Search, Step, results

Approximations = dict[str, float | None]
"""The ops that were approximated, each with the bound on its error where one is stated."""


_IN_GROUP = "it belongs to a QDQ group, which would no longer run as one integer kernel"


def decompose(
    op: Builder,
    node: ir.Node,
    is_unwanted: IsUnwanted,
    *,
    approximate: bool = False,
    break_qdq: bool = False,
    preferred: Rules | None = None,
    search: Search | None = None,
) -> Approximations:
    """Replace a node with ones that are not unwanted. An Error says what stood in the way.

    The `preferred` rules are tried before the registered ones. A `search` that has served equal
    nodes spares the trials.
    """
    search = search or Search(op, is_unwanted, preferred)
    _find_way(op, search, node, approximate, break_qdq)
    approximated: Approximations = {}

    def replace(node: ir.Node, chain: Sequence[Step]) -> None:
        op.scope = scope_of(node)
        rule, step = search.choose(node, approximate, chain), search.step(node)
        if rule.approximate:
            approximated[ops.name_of(node)] = rule.max_error
        for stored in [v for body in walk.bodies(node) for v in body.initializers.values()]:
            edits.hoist(stored, op.model.graph)  # copies of the body's nodes will use it
        for made in search.unwanted(op.replace(node, *results(op, node, rule))):
            replace(made, (*chain, step))

    replace(node, ())
    return approximated


def obstacle(
    op: Builder,
    node: ir.Node,
    is_unwanted: IsUnwanted,
    *,
    approximate: bool = False,
    break_qdq: bool = False,
    preferred: Rules | None = None,
) -> str | None:
    """Why `decompose` would refuse a node, or None. The graph is not edited."""
    try:
        _find_way(op, Search(op, is_unwanted, preferred), node, approximate, break_qdq)
    except Error as error:
        return str(error)
    return None


def _find_way(
    op: Builder, search: Search, node: ir.Node, approximate: bool, break_qdq: bool
) -> None:
    """Raises unless a decomposition exists, naming just the flags that would allow one."""
    op.scope = scope_of(node)
    lacking = {}
    try:
        search.choose(node, approximate)
    except DeadEnd as dead_end:
        with suppress(DeadEnd):
            search.choose(node, True)
            lacking["--approximate"] = f"{dead_end}. There is a way that is not exact"
        if not lacking:
            raise
    if not break_qdq and qdq.is_in_group(node):
        lacking["--break-qdq"] = _IN_GROUP
    if lacking:
        raise Error("; ".join(f"{why}: pass {flag} to accept it" for flag, why in lacking.items()))
