"""Standard ops that behave alike towards shapes and types."""

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
"""The ops that change only the shape, and keep the elements in their order."""

MOVING = frozenset(
    {
        *VIEWS,
        *("CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "Identity"),
        *("GatherElements", "GatherND", "Pad", "ReverseSequence", "Slice", "SpaceToDepth"),
        *("Split", "Tile", "Transpose", "Trilu"),
    }
)
"""The ops that copy elements, and compute none."""

MEASURING = frozenset({"Shape", "Size"})
"""The ops that read only the shape of their input."""

COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

CHOOSING = frozenset(
    {"ArgMax", "ArgMin", "Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK", "Where"}
)
"""The ops that pick elements by their order, or by a condition."""

ELEMENTWISE = COMPARING | {
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Celu", "Cos"),
    *("Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round"),
    *("Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish"),
    *("Tan", "Tanh", "ThresholdedRelu", "BitwiseNot"),
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Div", "Max"),
    *("Mean", "Min", "Mod", "Mul", "Or", "PRelu", "Pow", "Sub", "Sum", "Where", "Xor"),
}
"""The ops that work element by element, and whose inputs broadcast."""

SIZING = {
    **{f"{kind}Window": (0,) for kind in ("Blackman", "Hamming", "Hann")},
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Squeeze", "Unsqueeze"), (1,)),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "STFT": (1, 3),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}
"""For each op, the indices of the inputs whose values decide the size of its result."""
