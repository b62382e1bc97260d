"""The passes of `acdc rewrite`, in order."""

from acdc.passes.gradients import gradients
from acdc.passes.gradients.split import split
from acdc.passes.legalize import check_opset, denylist, opset, raise_opset
from acdc.passes.lowering import lower
from acdc.passes.lowering.declarations import declarations
from acdc.passes.lowering.safeguards import safeguards
from acdc.passes.optimize.simplify import simplify
from acdc.passes.pipeline import Pass, Pipeline
from acdc.passes.policy import check_policy
from acdc.passes.prepare.cache import fixed_cache
from acdc.passes.prepare.cut import cut
from acdc.passes.prepare.examples import one_example, per_example
from acdc.passes.prepare.normalize import normalize
from acdc.passes.prepare.pin import pin
from acdc.passes.prepare.resize import resize
from acdc.passes.prepare.specialize import specialize
from acdc.passes.prepare.strip import strip
from acdc.passes.state.control_dependencies import control_dependencies
from acdc.passes.state.hidden_state import hidden_state
from acdc.passes.state.resource_serialization import resource_serialization
from acdc.passes.training.collectives import collectives
from acdc.passes.training.condense import condense
from acdc.passes.training.eight_bits import eight_bits
from acdc.passes.training.head import head
from acdc.passes.training.loading import load
from acdc.passes.training.lora import lora
from acdc.passes.training.loss_pass import loss
from acdc.passes.training.stages import stages
from acdc.passes.training.step import optimizer
from acdc.passes.weights.ties import tie_embeddings

_PASSES = (
    Pass(normalize, essential=True),
    Pass(raise_opset, serves=("opset",)),  # early, so that all is built for the new opset
    Pass(pin, serves=("pin",), idles=True, changes_semantics=True),
    Pass(fixed_cache, serves=("cache_length",), idles=True, changes_semantics=True),
    Pass(specialize, serves=("shape",), idles=True, changes_semantics=True),
    Pass(cut, serves=("outputs", "cut"), idles=True, changes_semantics=True),
    Pass(resize, serves=("shape",), idles=True, essential=True, changes_semantics=True),
    Pass(one_example, serves=("per_example",), idles=True, changes_semantics=True),
    Pass(strip, serves=("strip",), idles=True),
    Pass(head, serves=("head",), idles=True, changes_semantics=True, prepares=True),
    Pass(load, serves=("load",), idles=True, changes_semantics=True, prepares=True),
    Pass(tie_embeddings, essential=True, prepares=True),
    Pass(hidden_state, serves=("state",)),
    Pass(condense),
    Pass(lora, serves=("lora", "load"), idles=True, changes_semantics=True, prepares=True),
    Pass(loss, serves=("loss",), idles=True, changes_semantics=True, keeps_shapes=True),
    Pass(gradients, serves=("grad",), keeps_shapes=True),
    Pass(per_example, serves=("per_example",), idles=True),
    Pass(eight_bits, serves=("narrow_products",), idles=True),
    Pass(collectives, serves=("replicated",), idles=True),
    Pass(optimizer, serves=("optimizer",), keeps_shapes=True),
    Pass(resource_serialization, serves=("state", "embed_state"), keeps_shapes=True),
    Pass(denylist, keeps_shapes=True),  # after the passes that may emit denied ops
    Pass(opset, serves=("opset",), keeps_shapes=True),  # after the passes that may emit later ops
    # It emits allowed ops only.
    Pass(simplify, serves=("simplify",), cleans=True, keeps_shapes=True),
    Pass(safeguards, essential=True, cleans=True, keeps_shapes=True),
    Pass(declarations, essential=True, cleans=True, keeps_shapes=True),
    Pass(split, serves=("split",), idles=True),
    Pass(stages, serves=("replicated",), idles=True),
    # Late, so that it sees the final effects.
    Pass(control_dependencies, serves=("unordered",), keeps_shapes=True),
    Pass(lower, essential=True, keeps_shapes=True),
    Pass(check_opset, essential=True, edits=False),
    Pass(check_policy, essential=True, edits=False),  # lowering emits ops too
)


def default_pipeline() -> Pipeline:
    """Returns the pipeline of `acdc rewrite`, to add passes to."""
    return Pipeline(_PASSES)
