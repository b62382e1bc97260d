"""Nodes that a runtime gets right alone, and wrong together, since its converter fuses them."""

import copy
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from acdc.ir.errors import Error
from acdc.passes.config.file import Config, read_policy
from acdc.passes.config.keys import KEYS
from acdc.passes.config.layers import options_for
from acdc.passes.config.runtime import Runtime
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.result import compile_model
from acdc.runtime.fitting.op_tests import OpTest
from acdc.runtime.fitting.parts import case_of, declare_outputs
from acdc.runtime.fitting.trials import Trials
from acdc.runtime.judge.precision import FLOAT32

Document = dict[str, Any]
"""What a target's file holds."""

_PERMITTED = {"approximate": True, "break_qdq": True}


def mended_for(pattern: OpTest, table: Document, trials: Trials) -> Document:
    """Adds the pattern's remedy to the table, if the pattern is right only with it."""
    mended = copy.deepcopy(table)
    if pattern.remedy in KEYS:
        mended["policy"][pattern.remedy] = True
    else:
        mended["runtime"]["deny"] = sorted({*table["runtime"]["deny"], pattern.remedy})
    # What is only avoided stays in some models, and in others gives way to such a pattern.
    plain = table | {"runtime": table["runtime"] | {"avoid": []}}
    tables = (table, plain) if table["runtime"].get("avoid") else (table,)
    is_wrong = any(_is_right(pattern, one, trials) is False for one in tables)
    return mended if is_wrong and _is_right(pattern, mended, trials) else table


def _is_right(pattern: OpTest, table: Document, trials: Trials) -> bool | None:
    """Whether the pattern runs right under this table, or None if the table cannot be met."""
    runtime = Runtime.read(table["runtime"] | {"allow": []}, Path())  # --op measures only some
    config = Config(policy=read_policy(table["policy"], "[policy]"), runtime=runtime)
    proto = onnx.shape_inference.infer_shapes(pattern.model())
    try:
        result = compile_model(proto, options_for(config, None, _PERMITTED), default_pipeline())
    except Error:
        return None
    case = case_of(ir.from_proto(proto), {name: pattern.arrays[name] for name in pattern.fed})
    declare_outputs(result.model, case)
    # A converter may put an approximation in a pattern's place, whose error adds up over layers.
    return trials.fault(result.model, [case], FLOAT32) is None
