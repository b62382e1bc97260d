"""The gradient rules, by op family. Each is its formula, in ops that have gradients too."""

from acdc.passes.gradients.rules import (  # noqa: F401  (they register their rules)
    classical,
    convolution,
    determinant,
    elementwise,
    geometry,
    indexing,
    layout,
    linear,
    losses,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    scatters,
    signal,
    softmax,
)
