"""The ids of the policy's rules, and the waivers that excuse their findings."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from acdc.ir import ops
from acdc.ir.schemas import OpKey

RULES = {
    "denied-op": "The op is on the deny list, or not on the allow list.",
    "opset": "The model's opset is later than the policy or the target allows.",
    "undeclared-effect": "Nothing says what the custom op reads and writes.",
    "unordered-hazard": "onnxruntime may reorder or drop an effect.",
    "dynamic-shape": "A shape is not proven to be static.",
    "rank": "A tensor may have more axes than the policy allows.",
    "element-type": "A tensor may have an element type that the policy does not list.",
    "attribute": "An attribute is outside the policy's limits.",
    "no-kernel": "The target has no kernel for the op, in this opset and with these types.",
    "unloadable": "The target is onnxruntime, which refuses to load the model.",
}
"""What each rule finds. Reports and waivers use these ids, so they never change."""


@dataclass(frozen=True)
class Waiver:
    rule: str
    reason: str
    paths: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    node: tuple[str, ...] = ()

    def covers(self, rule: str, op: OpKey | None, path: tuple[str, ...]) -> bool:
        """Whether it excuses a finding. `node` may name the node, its holder, or its whole path."""
        names = (*path, " > ".join(path))
        is_named = any(n == glob or fnmatchcase(n, glob) for glob in self.node for n in names)
        is_listed = op is not None and ops.matches_any(self.op, op)
        return rule == self.rule and (is_listed or not self.op) and (is_named or not self.node)

    def __str__(self) -> str:
        scopes = {"paths": self.paths, "op": self.op, "node": self.node}
        given = [f"{key} = {list(globs)}" for key, globs in scopes.items() if globs]
        return f"the waiver of {self.rule}" + (f" for {', '.join(given)}" if given else "")
