"""For each op, the axes along which it treats all slices alike. A batch can lie on any of those."""

import string
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from acdc.ir import families, ops
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey

Function = TypeVar("Function", bound=Callable[..., Any])


class ParallelAxis(NamedTuple):
    inputs: Mapping[int, int]
    """The axis in each input that has it, by that input's index."""
    outputs: int | Sequence[int]
    sizes: int | None = None
    """The input that holds the size of each of the result's axes."""


class Lift(NamedTuple):
    """The same op on inputs that have a new first axis."""

    inputs: Collection[int]
    settings: Mapping[str, Any] = {}
    """The attributes or inputs that change, by name. One may be a function of the new inputs."""


class Signature(NamedTuple):
    parallel_axes: Sequence[ParallelAxis]
    lift: Lift | None = None
    broadcasts: bool = False
    """Whether an input may lack a parallel axis, or have the size 1 there."""
    is_led: bool = False
    """Whether the other inputs only broadcast to the first."""


SIGNATURES: dict[OpKey, Callable[..., Signature]] = {}


def signature(*op_names: str) -> Callable[[Function], Function]:
    """Decorates `rule(op, *inputs, **attributes)`. It raises an Error for a form that it lacks."""

    def register(rule: Function) -> Function:
        SIGNATURES.update(dict.fromkeys(map(ops.parse, op_names), rule))
        return rule

    return register


def _contrib(*op_types: str) -> list[str]:
    return [f"com.microsoft::{op_type}" for op_type in op_types]


def _beside(
    x: Expr,
    busy: Iterable[int],
    inputs: Collection[int] = (0,),
    keeps: bool = True,
    **settings: Any,
) -> Signature:
    """The signature of an op that works along the `busy` axes, and `keeps` them or not."""
    taken = {axis % x.rank for axis in busy}
    free = [axis for axis in range(x.rank) if axis not in taken]
    parallel = [
        ParallelAxis(dict.fromkeys(inputs, a), a if keeps else n) for n, a in enumerate(free)
    ]
    return Signature(parallel, Lift(inputs, settings))


def _later(x: Expr, axes: Iterable[int]) -> list[int]:
    return [axis % x.rank + 1 for axis in axes]


def _broadcast(inputs: Mapping[int, Expr | None], skipped: int = 0, **more: bool) -> Signature:
    """The signature of an op that broadcasts along all axes but the last `skipped`."""
    given = {index: x for index, x in inputs.items() if x is not None}
    axes = range(-max(x.rank for x in given.values()), -skipped)
    return Signature(
        [ParallelAxis(dict.fromkeys(given, a), a) for a in axes], Lift(given), True, **more
    )


def _first(*inputs: int) -> Signature:
    return Signature([ParallelAxis(dict.fromkeys(inputs or (0,), 0), 0)])


@signature(
    *families.ELEMENTWISE - {"Clip", "PRelu"}, "acdc::StopGradient", *_contrib("Gelu", "QuickGelu")
)
def elementwise(op: Builder, *inputs: Expr, **attributes: Any) -> Signature:
    if attributes.get("axis") is not None:
        raise Error("an early opset aligns its inputs otherwise")
    return _broadcast(dict(enumerate(inputs)))


@signature("PRelu")
def prelu(op: Builder, x: Expr, slope: Expr) -> Signature:
    return _broadcast({0: x, 1: slope}, is_led=True)


@signature(
    *("Bernoulli", "CastLike", "Clip", "Dropout", "RandomNormalLike", "RandomUniformLike"),
    *("RegexFullMatch", "ai.onnx.ml::Binarizer", "ai.onnx.ml::LabelEncoder"),
    *_contrib("QLinearLeakyRelu", "QLinearSigmoid"),
)
def of_the_first(op: Builder, x: Expr, *settings: Expr | None) -> Signature:
    return _beside(x, [])


@signature(*_contrib("QLinearAdd", "QLinearMul"))
def quantized_arithmetic(op: Builder, *inputs: Expr | None) -> Signature:
    return _broadcast({0: inputs[0], 3: inputs[3]})


@signature("QuantizeLinear", "DequantizeLinear", *_contrib("QuantizeLinear", "DequantizeLinear"))
def quantizer(op: Builder, x: Expr, scale: Expr, *zero: Expr | None, axis: int | None) -> Signature:
    if scale.shape in ((), (1,)):
        return _beside(x, [])
    if scale.rank > 1 or axis is None:
        raise Error("it has a scale for each block")
    return _beside(x, [axis], axis=axis % x.rank + 1)


@signature("Softmax", "LogSoftmax", "Hardmax")
def softmax(op: Builder, x: Expr, *, axis: int) -> Signature:
    if op.opset >= 13:
        return _beside(x, [axis], axis=axis % x.rank + 1)
    if axis == -1 and x.rank > 2:  # the default was 1
        return _first()
    return _beside(x, range(axis % x.rank, x.rank), axis=axis % x.rank + 1)


@signature("LpNormalization", "Split", "TopK")
def along_an_axis(op: Builder, x: Expr, *settings: Expr | None, axis: int) -> Signature:
    return _beside(x, [axis], axis=axis % x.rank + 1)


@signature("CumSum", "CumProd")
def cumulative(op: Builder, x: Expr, axis: Expr) -> Signature:
    (along,) = idioms.integers(axis, "axis")
    return _beside(x, [along], axis=along % x.rank + 1)


@signature("Concat")
def concat(op: Builder, *parts: Expr, axis: int) -> Signature:
    return _beside(parts[0], [axis], range(len(parts)), axis=axis % parts[0].rank + 1)


@signature("ArgMax", "ArgMin")
def extreme(op: Builder, x: Expr, *, axis: int, keepdims: int) -> Signature:
    return _beside(x, [axis], keeps=bool(keepdims), axis=axis % x.rank + 1)


@signature(
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
def reduce(
    op: Builder, x: Expr, axes: Expr | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Signature:
    named = [] if axes is None else idioms.integers(axes, "axes")
    if not named and noop_with_empty_axes:
        return _beside(x, [])
    if not x.rank:
        raise Error("it reduces a scalar")
    busy = named or range(x.rank)
    return _beside(x, busy, keeps=bool(keepdims), axes=_later(x, busy))


@signature("MeanVarianceNormalization")
def mean_variance(op: Builder, x: Expr, *, axes: Sequence[int]) -> Signature:
    return _beside(x, axes, axes=_later(x, axes))


@signature("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(op: Builder, x: Expr, *parameters: Expr | None, axis: int) -> Signature:
    if any(p is not None and p.rank > x.rank - axis % x.rank for p in parameters):
        raise Error("its scale has more axes than it normalizes")
    return _beside(x, range(axis % x.rank, x.rank), axis=axis % x.rank + 1)


@signature(*_contrib("BiasGelu", "FastGelu", "MatMulNBits", "MatMulBnb4"))
def along_the_last(op: Builder, x: Expr, *weights: Expr | None) -> Signature:
    return _beside(x, [-1])


@signature(*_contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_norm(op: Builder, x: Expr, skip: Expr, *parameters: Expr | None) -> Signature:
    if x.shape[:1] != skip.shape[:1] or x.rank != skip.rank:
        raise Error("its skip broadcasts")
    alike = (axis for axis in range(x.rank - 1) if x.shape[axis] == skip.shape[axis])
    return Signature([ParallelAxis({0: axis, 1: axis}, axis) for axis in alike])


@signature(*_contrib("EmbedLayerNormalization"))
def embed_norm(op: Builder, ids: Expr, *others: Expr | None) -> Signature:
    return _first(0, 1, 7, 8)


@signature(*_contrib("Attention"))
def projecting_attention(op: Builder, *inputs: Expr | None, outputs: int) -> Signature:
    x, _, _, mask, *more = (*inputs, None, None)
    if outputs > 1 or any(one is not None for one in more):
        raise Error("it has a cache or a bias")
    if x is not None and mask is not None and mask.shape[0] != x.shape[0]:
        raise Error("its mask lists starts and ends")
    return _first(0, 3)


@signature("Trilu")
def of_matrices(op: Builder, x: Expr, *settings: Expr | None) -> Signature:
    return _beside(x, [-2, -1])


@signature("Det")
def determinant(op: Builder, x: Expr) -> Signature:
    return _beside(x, [-2, -1], keeps=False)


@signature("Transpose")
def transpose(op: Builder, x: Expr, *, perm: Sequence[int] | None) -> Signature:
    order = list(perm or reversed(range(x.rank)))
    parallel = [ParallelAxis({0: axis}, place) for place, axis in enumerate(order)]
    return Signature(parallel, Lift([0], {"perm": [0, *_later(x, order)]}))


@signature("Squeeze")
def squeeze(op: Builder, x: Expr, axes: Expr | None = None) -> Signature:
    named = [] if axes is None else idioms.integers(axes, "axes")
    if not named:
        raise Error("it names no axes")
    return _beside(x, named, keeps=False, axes=_later(x, named))


@signature("Unsqueeze")
def unsqueeze(op: Builder, x: Expr, axes: Expr) -> Signature:
    named = idioms.integers(axes, "axes")
    new = [axis % (x.rank + len(named)) for axis in named]
    old = [axis for axis in range(x.rank + len(new)) if axis not in new]
    parallel = [ParallelAxis({0: axis}, place) for axis, place in enumerate(old)]
    return Signature(parallel, Lift([0], {"axes": [axis + 1 for axis in new]}))


@signature("Slice")
def slice_(op: Builder, x: Expr, starts: Expr, ends: Expr, *more: Expr | None) -> Signature:
    axes, (count,) = more[0] if more else None, starts.shape
    if axes is None and not isinstance(count, int):
        raise Error("the number of its axes is not known")
    busy = range(count) if axes is None else idioms.integers(axes, "axes")  # type: ignore[arg-type]
    later = op(_later(x, busy), starts) if op.opset >= 10 else _later(x, busy)
    return _beside(x, busy, axes=later)


@signature("Pad")
def pad(op: Builder, x: Expr, pads: Expr, *more: Expr | None) -> Signature:
    if len(more) > 1 and more[1] is not None:
        axes = idioms.integers(more[1], "axes")
        return _beside(x, axes, axes=_later(x, axes))
    if (known := pads.fact.integers) is not None:
        wider: Any = [0, *known[: x.rank], 0, *known[x.rank :]]
    else:
        wider = lambda fed: op.Reshape(op.Pad(op.Reshape(fed[1], [2, -1]), [0, 1, 0, 0]), [-1])  # noqa: E731
    amounts = [None] * 2 * x.rank if pads.fact.contents is None else pads.fact.contents
    busy = (a for a in range(x.rank) if amounts[a] != 0 or amounts[a + x.rank] != 0)
    return _beside(x, busy, pads=wider)


@signature("Tile")
def tile(op: Builder, x: Expr, repeats: Expr) -> Signature:
    counts = [None] * x.rank if repeats.fact.contents is None else repeats.fact.contents
    busy = (axis for axis, count in enumerate(counts) if count != 1)
    return _beside(x, busy, repeats=lambda fed: op([1, fed[1]]))


@signature("Resize", "Upsample")
def resize(op: Builder, x: Expr, *inputs: Expr | None, **attributes: Any) -> Signature:
    given = [one for one in inputs[-2:] if one is not None and one.shape != (0,)]
    if (axes := attributes.get("axes")) and all(axis % x.rank for axis in axes):
        return _first()
    is_cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_ratio = attributes.get("keep_aspect_ratio_policy") not in (None, "stretch")
    if axes or is_cropped or keeps_ratio or not given or given[-1].fact.contents is None:
        raise Error("it may resize its first axis")
    are_sizes, first = given[-1].dtype == idioms.INT64, given[-1].fact.contents[0]
    if first != (x.shape[0] if are_sizes else 1):
        raise Error("it may resize its first axis")
    return Signature([ParallelAxis({0: 0}, 0, sizes=3 if are_sizes else None)])


@signature("Gather")
def gather(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Signature:
    axis %= x.rank
    around = [a for a in range(x.rank) if a != axis]
    parallel = [ParallelAxis({0: a}, a if a < axis else a + indices.rank - 1) for a in around]
    parallel += [ParallelAxis({1: a}, axis + a) for a in range(indices.rank)]
    return Signature(parallel, Lift([0], {"axis": axis + 1}))


@signature(*_contrib("GatherBlockQuantized"))
def gather_blocks(op: Builder, x: Expr, indices: Expr, *more: Any, gather_axis: int) -> Signature:
    return Signature([ParallelAxis({1: a}, gather_axis % x.rank + a) for a in range(indices.rank)])


@signature("GatherElements", "ScatterElements", "Scatter")
def by_elements(op: Builder, x: Expr, indices: Expr, *updates: Expr, axis: int) -> Signature:
    busy = [axis, *(a for a in range(x.rank) if x.shape[a] != indices.shape[a])]
    return _beside(x, busy, range(2 + len(updates)), axis=axis % x.rank + 1)


@signature("GatherND")
def gather_nd(op: Builder, x: Expr, indices: Expr, *, batch_dims: int) -> Signature:
    if not isinstance(depth := indices.shape[-1], int):
        raise Error("the length of its indices is not known")
    parallel = [
        ParallelAxis({0: a, 1: a}, a) for a in range(batch_dims) if x.shape[a] == indices.shape[a]
    ]
    parallel += [ParallelAxis({1: a}, a) for a in range(batch_dims, indices.rank - 1)]
    parallel += [ParallelAxis({0: a}, a - x.rank) for a in range(batch_dims + depth, x.rank)]
    return Signature(
        parallel, Lift([0, 1], {"batch_dims": batch_dims + 1}) if op.opset >= 12 else None
    )


@signature("OneHot")
def one_hot(op: Builder, indices: Expr, *settings: Expr, axis: int) -> Signature:
    axis %= indices.rank + 1
    parallel = [ParallelAxis({0: a}, a + (a >= axis)) for a in range(indices.rank)]
    return Signature(parallel, Lift([0], {"axis": axis + 1}))


@signature("MatMul")
def matmul(op: Builder, a: Expr, b: Expr) -> Signature:
    if b.rank == 1 or (a.rank, b.rank) == (1, 2):
        return _beside(a, [-1])
    if a.rank == 1:
        raise Error("it multiplies a vector with several matrices")
    stacks = _broadcast({0: a, 1: b}, skipped=2)
    return stacks._replace(
        parallel_axes=[*stacks.parallel_axes, ParallelAxis({0: -2}, -2), ParallelAxis({1: -1}, -1)]
    )


@signature("MatMulInteger", "QLinearMatMul", *_contrib("MatMulIntegerToFloat"))
def integer_matmul(op: Builder, a: Expr, *others: Expr | None) -> Signature:
    if sum(x is not None and x.rank > 1 for x in others) > 1 or a.rank < 2:
        raise Error("it has parameters for each row")
    if any(x is not None and x.rank > 2 for x in others):
        raise Error("it has several matrices")
    return _beside(a, [-1])


@signature("Gemm", *_contrib("FusedGemm"))
def gemm(op: Builder, a: Expr, b: Expr, c: Expr | None = None, *, transA: int) -> Signature:
    inputs = {0: -1 if transA else -2} | ({} if c is None else {2: -2})
    return Signature([ParallelAxis(inputs, 0)], broadcasts=True, is_led=True)


@signature(*_contrib("QGemm"))
def quantized_gemm(op: Builder, a: Expr, *others: Expr | None, transA: int) -> Signature:
    if len(others) > 5 and others[5] is not None and others[5].rank > 1:
        raise Error("it has a bias for each row")
    return Signature([ParallelAxis({0: int(bool(transA))}, 0)])


@signature("Einsum")
def einsum(op: Builder, *inputs: Expr, equation: str) -> Signature:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        right = "..." * ("..." in left) + "".join(once)

    def place(term: str, letter: str) -> int:
        before, _, after = term.partition(letter)
        return -1 - len(after) if "..." in before else len(before)

    parallel = [
        ParallelAxis(
            {n: place(t, letter) for n, t in enumerate(terms) if letter in t}, place(right, letter)
        )
        for letter in right
        if letter.isalpha() and all(term.count(letter) < 2 for term in terms)
    ]
    parallel = [
        one for one in parallel if len({inputs[n].shape[a] for n, a in one.inputs.items()}) == 1
    ]
    new = next(letter for letter in string.ascii_lowercase if letter not in equation)
    lifted = f"{','.join(new + term for term in terms)}->{new}{right}"
    return Signature(parallel, Lift(range(len(inputs)), {"equation": lifted}))


@signature(
    *("AveragePool", "Col2Im", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "LpPool", "LRN"),
    *("InstanceNormalization", "Multinomial", "QLinearConv", "SpaceToDepth", "STFT"),
    *_contrib("QLinearAveragePool", "QLinearGlobalAveragePool"),
)
def by_example(op: Builder, x: Expr, *parameters: Expr | None) -> Signature:
    return _first()


@signature("MaxPool", "BatchNormalization")
def by_example_alone(
    op: Builder, x: Expr, *more: Expr, outputs: int, **attributes: Any
) -> Signature:
    if outputs > 1 or attributes.get("training_mode"):
        raise Error("its indices or its statistics span the examples")
    return _first()


@signature(
    *(f"ai.onnx.ml::{name}" for name in ("Imputer", "Normalizer", "Scaler", "TreeEnsemble")),
    *(f"ai.onnx.ml::{kind}Classifier" for kind in ("Linear", "SVM", "TreeEnsemble")),
    *(f"ai.onnx.ml::{kind}Regressor" for kind in ("Linear", "SVM", "TreeEnsemble")),
)
def by_record(op: Builder, x: Expr) -> Signature:
    if x.rank != 2:
        raise Error("its input is no table")
    return _first()


@signature("GridSample")
def grid_sample(op: Builder, x: Expr, grid: Expr) -> Signature:
    return _first(0, 1)


@signature("DeformConv")
def deform_conv(op: Builder, *inputs: Expr | None) -> Signature:
    return _first(0, 2, 4)


@signature("DFT")
def dft(op: Builder, x: Expr, *settings: Expr | None, **attributes: Any) -> Signature:
    given = settings[1] if len(settings) > 1 else None
    (axis,) = [1 if op.opset < 20 else -2] if given is None else idioms.integers(given, "axis")
    return _beside(x, [axis, -1], axis=axis % x.rank + 1)


@signature("GRU", "LSTM", "RNN")
def recurrent(op: Builder, *inputs: Expr | None, layout: int | None) -> Signature:
    if layout:
        return _first(0, 4, 5, 6)
    return Signature([ParallelAxis({0: 1, 4: 0, 5: 1, 6: 1}, [2, 1, 1])])


@signature("RotaryEmbedding")
def rotary(op: Builder, x: Expr, cos: Expr, sin: Expr, places: Expr | None = None) -> Signature:
    return _first(0, 1, 2) if places is None else _first(0, 3)
