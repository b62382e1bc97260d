"""An attribute or an input that the rules do not know is refused, and never dropped."""

from dataclasses import replace

import kit
import onnx_ir as ir
import pytest

import acdc
from acdc.ir import audited, schemas
from acdc.passes.decompositions.registry import DECOMPOSITIONS
from acdc.passes.gradients.registry import RULES


def model(call):
    return kit.parse(f"g (float[4] x) => (float[4] y) {{ y = {call} }}")


@pytest.mark.parametrize("flags", [{"grad": "y", "wrt": "x"}, {"deny": ["*Gelu", "Softsign"]}])
@pytest.mark.parametrize(
    ("call", "novelty"),
    [
        ("com.microsoft.QuickGelu<gain = 2.0>(x)", "attribute 'gain'"),
        ("com.microsoft.Gelu<gain = 2.0>(x)", "attribute 'gain'"),
        ("com.microsoft.Gelu(x, x)", "input 'x'"),
        ("Softsign<gain = 2.0>(x)", "attribute 'gain'"),
    ],
)
def test_it_is_refused_by_name(call, novelty, flags):
    with pytest.raises(acdc.Error, match=f"does not know its {novelty}"):
        acdc.rewrite(model(call), **flags)


def test_a_later_runtimes_attribute_passes_at_its_default_only(monkeypatch):
    key, history = ("com.microsoft", "QuickGelu"), schemas.history
    (schema,) = history(key)
    added = {"gain": schemas.Attribute(ir.AttributeType.FLOAT, 1.0)}
    later = [replace(schema, attributes={**schema.attributes, **added})]
    monkeypatch.setattr(schemas, "history", lambda op: later if op == key else history(op))
    assert acdc.rewrite(model("com.microsoft.QuickGelu<gain = 1.0>(x)"), grad="y", wrt="x")
    with pytest.raises(acdc.Error, match="attribute 'gain'"):
        acdc.rewrite(model("com.microsoft.QuickGelu<gain = 2.0>(x)"), grad="y", wrt="x")


def test_every_contributed_op_with_a_rule_is_listed():
    acdc.default_pipeline()
    for key in {*RULES, *DECOMPOSITIONS}:
        if key[0] != "acdc" and schemas.history(key):
            assert audited.novelty(ir.node(key[1], [], {"gain": 2.0}, domain=key[0])), key
