"""Standard ops that behave alike towards shapes and types."""

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
"""They keep the elements in their order."""

MOVING = frozenset(
    {
        *VIEWS,
        *("CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "Identity"),
        *("GatherElements", "GatherND", "Pad", "ReverseSequence", "Slice", "SpaceToDepth"),
        *("Split", "Tile", "Transpose", "Trilu"),
    }
)
"""They copy elements, and compute none."""

MEASURING = frozenset({"Shape", "Size"})
"""They read no element."""

COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

CHOOSING = frozenset(
    {"ArgMax", "ArgMin", "Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK", "Where"}
)
"""They pick elements by their order, or by a condition."""

ELEMENTWISE = COMPARING | {
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Celu", "Cos"),
    *("Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round"),
    *("Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish"),
    *("Tan", "Tanh", "ThresholdedRelu", "BitwiseNot"),
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Div", "Max"),
    *("Mean", "Min", "Mod", "Mul", "Or", "PRelu", "Pow", "Sub", "Sum", "Where", "Xor"),
}
"""Their inputs broadcast."""
