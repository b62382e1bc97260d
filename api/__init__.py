"""acdc gives ONNX gradients, state and program order, and writes plain ONNX."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acdc.driver import compare, rewrite, train
    from acdc.frontend.batching import vmap
    from acdc.frontend.control_flow import assert_that, cond, scan, while_loop
    from acdc.frontend.derivatives import (
        custom_gradient,
        grad,
        gradients,
        stop_gradient,
        value_and_grad,
    )
    from acdc.frontend.function import function
    from acdc.frontend.graph import Graph, Spec, control_dependencies
    from acdc.frontend.loading import load
    from acdc.frontend.mode import init_scope
    from acdc.frontend.optimizer import Optimizer
    from acdc.frontend.replicas import Replicas
    from acdc.frontend.tensor import Tensor, ops, tensor
    from acdc.frontend.variable import Variable
    from acdc.ir.build.builder import Builder
    from acdc.ir.build.expr import Expr
    from acdc.ir.effects.declarations import register_effects
    from acdc.ir.effects.resources import register_resolver
    from acdc.ir.errors import Error, PolicyError, RunError, VerificationError
    from acdc.passes.context import Context
    from acdc.passes.decompositions import register_decomposition
    from acdc.passes.default_pipeline import default_pipeline
    from acdc.passes.gradients import register_gradient
    from acdc.passes.optimize.patterns import Pattern
    from acdc.passes.pipeline import Pipeline
    from acdc.passes.result import Result
    from acdc.runtime.adapters import register_runtime
    from acdc.runtime.fitting.failures import FitError
    from acdc.runtime.kernels import kernel
    from acdc.runtime.session import Session

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else importing it leaves a file of ids

# Imported on first use, so that `acdc --help` loads neither onnx nor onnxruntime.
_HOMES = {
    "Builder": "ir.build.builder",
    "Context": "passes.context",
    "Error": "ir.errors",
    "Expr": "ir.build.expr",
    "FitError": "runtime.fitting.failures",
    "Graph": "frontend.graph",
    "Optimizer": "frontend.optimizer",
    "Pattern": "passes.optimize.patterns",
    "Pipeline": "passes.pipeline",
    "PolicyError": "ir.errors",
    "Replicas": "frontend.replicas",
    "Result": "passes.result",
    "RunError": "ir.errors",
    "Session": "runtime.session",
    "Spec": "frontend.graph",
    "Tensor": "frontend.tensor",
    "Variable": "frontend.variable",
    "VerificationError": "ir.errors",
    "assert_that": "frontend.control_flow",
    "compare": "driver",
    "cond": "frontend.control_flow",
    "control_dependencies": "frontend.graph",
    "custom_gradient": "frontend.derivatives",
    "default_pipeline": "passes.default_pipeline",
    "function": "frontend.function",
    "grad": "frontend.derivatives",
    "gradients": "frontend.derivatives",
    "init_scope": "frontend.mode",
    "kernel": "runtime.kernels",
    "load": "frontend.loading",
    "ops": "frontend.tensor",
    "register_decomposition": "passes.decompositions",
    "register_effects": "ir.effects.declarations",
    "register_gradient": "passes.gradients",
    "register_resolver": "ir.effects.resources",
    "register_runtime": "runtime.adapters",
    "rewrite": "driver",
    "scan": "frontend.control_flow",
    "stop_gradient": "frontend.derivatives",
    "tensor": "frontend.tensor",
    "train": "driver",
    "value_and_grad": "frontend.derivatives",
    "vmap": "frontend.batching",
    "while_loop": "frontend.control_flow",
}

__all__ = [
    "Builder",
    "Context",
    "Error",
    "Expr",
    "FitError",
    "Graph",
    "Optimizer",
    "Pattern",
    "Pipeline",
    "PolicyError",
    "Replicas",
    "Result",
    "RunError",
    "Session",
    "Spec",
    "Tensor",
    "Variable",
    "VerificationError",
    "assert_that",
    "compare",
    "cond",
    "control_dependencies",
    "custom_gradient",
    "default_pipeline",
    "function",
    "grad",
    "gradients",
    "init_scope",
    "kernel",
    "load",
    "ops",
    "register_decomposition",
    "register_effects",
    "register_gradient",
    "register_resolver",
    "register_runtime",
    "rewrite",
    "scan",
    "stop_gradient",
    "tensor",
    "train",
    "value_and_grad",
    "vmap",
    "while_loop",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'acdc' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"acdc.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
