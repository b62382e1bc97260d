"""Which ops a model may hold, by name or by form."""

from collections.abc import Iterator
from functools import cache, lru_cache

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.schemas import ACDC, OpKey
from acdc.ir.shapes import Shapes
from acdc.passes.config import forms
from acdc.passes.config.forms import OpForm
from acdc.passes.config.options import Options
from acdc.passes.decompositions.qdq import QUANTIZERS
from acdc.passes.policy.traits import surroundings, traits


class Lists:
    """What one party denies and allows: the user, or a runtime."""

    def __init__(self, deny: tuple[str, ...], allow_lists: tuple[tuple[str, ...], ...]) -> None:
        self._denied = list(map(forms.parse, deny))
        self._allow_lists = tuple(filter(None, allow_lists))
        """The allow lists, on each of which an op must be."""
        self.objection, self.forms = cache(self._objection), cache(self._forms)

    @property
    def is_empty(self) -> bool:
        return not self._denied and not self._allow_lists

    def _objection(self, key: OpKey) -> str | None:
        for form in self._denied:
            if not form.traits and ops.matches(form.op, key):
                by = "" if form.op == ops.display_name(key) else f" by {form.op!r}"
                return f"{ops.display_name(key)} is denied{by}"
        # acdc's own ops never reach the result; what they are lowered to is judged then.
        if key[0] != ACDC and not all(ops.matches_any(one, key) for one in self._allow_lists):
            return f"{ops.display_name(key)} is not on the allow list"
        return None

    def _forms(self, key: OpKey) -> list[OpForm]:
        return [form for form in self._denied if form.traits and ops.matches(form.op, key)]

    def denied_forms(self, node: ir.Node, shapes: Shapes) -> list[OpForm]:
        candidates = self.forms(ops.key_of(node))
        own = traits(node, shapes) | surroundings(node) if candidates else frozenset()
        return [OpForm(ops.name_of(node), form.traits) for form in candidates if form.traits <= own]

    def objection_to_form(self, node: ir.Node, shapes: Shapes) -> str | None:
        return next((f"{form} is denied" for form in self.denied_forms(node, shapes)), None)


lists_of = lru_cache(64)(Lists)


class Policy:
    def __init__(self, options: Options) -> None:
        self.own = lists_of(options.deny, (options.allow, *options.allow_lists))
        self._every = [self.own, *(lists_of(one.deny, (one.allow,)) for one in options.runtimes)]

    def denies(self, key: OpKey) -> bool:
        """Whether an op is denied in every form."""
        return any(lists.objection(key) for lists in self._every)

    def denies_form(self, key: OpKey, own: frozenset[str]) -> bool:
        """Whether a node of this op with these traits is denied."""
        forms = (form for lists in self._every for form in lists.forms(key))
        return self.denies(key) or any(form.traits <= own for form in forms)

    @property
    def takes_quantizers(self) -> bool:
        """Whether the quantizer ops are allowed in some form."""
        return not any(self.denies(("", op_type)) for op_type in QUANTIZERS)

    def denied_forms(self, node: ir.Node, shapes: Shapes) -> Iterator[OpForm]:
        return (form for lists in self._every for form in lists.denied_forms(node, shapes))
