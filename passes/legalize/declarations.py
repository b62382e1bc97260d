"""Rewrites what a model declares, so that no converter misreads it."""

import onnx_ir as ir

from acdc.ir.exporters import size_name


def import_the_standard_first(model: ir.Model) -> None:
    """Puts the standard opset first, since a converter may take the first for the model's own."""
    for domain in [domain for domain in model.opset_imports if domain]:
        model.opset_imports[domain] = model.opset_imports.pop(domain)


def unname_anonymous_sizes(model: ir.Model) -> None:
    """Removes names such as Paddle's "?", since TensorRT takes all sizes of a name for equal."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None and value.shape.is_dynamic():
            value.shape = ir.Shape([n if isinstance(n, int) else size_name(n) for n in value.shape])
