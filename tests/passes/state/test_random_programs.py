"""Rewritten programs on onnxruntime, against the same programs in plain Python.

ACDC_PROGRAMS=2000 runs the full set.
"""

import os
from itertools import product

import effect_ops
import kit
import pytest
from programs import VARIABLES, Program

import acdc
from acdc.ir.effects import hazards
from acdc.passes.state import control_dependencies

INPUTS = [kit.floats(2, 9), kit.floats(4, 1)]
SEEDS = range(int(os.environ.get("ACDC_PROGRAMS", 40)))
MODES = list(product([True, False], [False, True]))


def behaviour(result, optimize, parallel, init=None):
    opened, init = kit.session(result, optimize, parallel), init or result.init_proto()
    state = {} if init is None else kit.run(init)
    effect_ops.world.reset()
    totals = []
    for x in INPUTS:
        outputs = kit.outputs(opened, {"x": x} | state)
        state = {name: outputs[f"{name}.next"] for name in state}
        totals.append(next(iter(outputs.values())).tolist())
    variables = VARIABLES | {name: value.tolist() for name, value in state.items()}
    return totals, variables, effect_ops.world.store, effect_ops.world.log


def expected(program):
    totals, variables, world = program.reference(INPUTS)
    return totals, variables, world.store, world.log


@pytest.mark.parametrize("seed", SEEDS)
def test_program_runs_in_program_order_and_rewrites_to_itself(seed):
    program = Program(seed)
    result = acdc.rewrite(program.proto(), config=effect_ops.CONFIG)
    for optimize, parallel in MODES:
        assert behaviour(result, optimize, parallel) == expected(program), (optimize, parallel)
    once = result.to_proto()
    config = None if once.metadata_props else effect_ops.CONFIG  # a changed model remembers its own
    again = acdc.rewrite(once, config=config).to_proto()
    assert again.SerializeToString() == once.SerializeToString()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_optimizer_keeps_the_order_before_and_after_lowering(seed):
    program = Program(seed)
    result = acdc.rewrite(program.proto(), config=effect_ops.CONFIG, simplify=True)
    lowered = acdc.rewrite(program.proto(), config=effect_ops.CONFIG)
    again = acdc.rewrite(lowered.to_proto(), config=effect_ops.CONFIG, simplify=True)
    for optimize, parallel in MODES:
        assert behaviour(result, optimize, parallel) == expected(program), (optimize, parallel)
    assert behaviour(again, True, True, lowered.init_proto()) == expected(program)


@pytest.mark.parametrize(
    "kind", ["read after write", "write after read", "write after write", "barrier"]
)
def test_programs_fail_and_the_proof_objects_without_one_kind_of_edge(kind, monkeypatch):
    def fewer(graph, effects):
        return (hazard for hazard in hazards.hazards(graph, effects) if hazard.kind != kind)

    def is_misordered(program):
        result = acdc.rewrite(program.proto(), config=effect_ops.CONFIG)
        return behaviour(result, True, False) != expected(program)

    monkeypatch.setattr(control_dependencies, "hazards", fewer)
    with monkeypatch.context() as unproven:
        unproven.setattr("acdc.ir.effects.order_proof.hazards", fewer)
        victim = next(filter(is_misordered, map(Program, range(120))), None)
    assert victim is not None
    with pytest.raises(acdc.Error, match="may run before"):
        acdc.rewrite(victim.proto(), config=effect_ops.CONFIG)
