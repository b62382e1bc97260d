"""`--verify`: the rewritten model on onnxruntime, against the original run node by node."""

from acdc.runtime.verification.comparison import succeeded, verify

__all__ = ["succeeded", "verify"]
