"""Decides whether a target suits a faster way of computing a step: does it run these ops well?"""

from collections.abc import Collection
from typing import NamedTuple

from acdc.ir import ops
from acdc.passes.config.options import Options
from acdc.passes.policy.lists import Policy


class Demands(NamedTuple):
    """What a faster or leaner way of computing something asks of the target."""

    op_types: Collection[str]
    providers: Collection[str]
    """The providers of onnxruntime on which it pays. Without a target, that is the CPU's."""
    is_dynamic: bool = False
    """Whether it needs sizes that are known only at run time, and types and ranks of its choice."""


def provider_of(options: Options) -> str:
    """The provider to build for. Of several it is the GPU's, whose code runs on a CPU too."""
    return next((runtime.name for runtime in options.runtimes if runtime.name != "cpu"), "cpu")


def are_met(demands: Demands, options: Options) -> bool:
    if not {runtime.name for runtime in options.runtimes} <= {"cpu", *demands.providers}:
        return False
    if provider_of(options) not in demands.providers:
        return False
    if demands.is_dynamic and (options.static_shapes or options.types or options.max_rank):
        return False
    policy, limited = Policy(options), [limit.op for limit in options.attributes]
    return not any(
        policy.own.objection(key) or policy.own.forms(key) or ops.matches_any(limited, key)
        for key in (("", op_type) for op_type in demands.op_types)
    )
