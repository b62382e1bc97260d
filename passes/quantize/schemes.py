"""The schemes that a layer can take, and which of them a target runs well."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Self

from acdc.ir.errors import Error
from acdc.passes.config.options import Options
from acdc.passes.policy import Policy
from acdc.passes.quantize.rounding import BYTES, PAIRED_BYTES, Format

TYPES = ("float16", "int8", "int4")

_DYNAMIC_OPS = ("DynamicQuantizeLinear", "MatMulInteger")
_WITHOUT_INTEGER_KERNELS = ("cuda", "webgpu")


class Arithmetic(Enum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    STATIC = "static"
    """On codes whose range was fixed by the examples."""
    DYNAMIC = "dynamic"
    BY_ROWS = "dynamic by rows"
    """Each row of the input has a range of its own."""


class Scheme(NamedTuple):
    arithmetic: Arithmetic
    codes: Format | None = None
    is_stored_in_float16: bool = False

    @property
    def is_float32(self) -> bool:
        return self == FLOAT32

    @property
    def gains_by_tuning(self) -> bool:
        """Whether tuning helps. In the other schemes the errors are noise, which it cannot undo."""
        return self.arithmetic == Arithmetic.STATIC or bool(self.codes and self.codes.bits < 8)

    def __str__(self) -> str:
        if self.codes is None:
            is_stored = self.is_stored_in_float16 and self.arithmetic == Arithmetic.FLOAT32
            return "float16 weights only" if is_stored else self.arithmetic.value
        if self.codes.block:
            return f"int{self.codes.bits} in blocks of {self.codes.block}"
        is_stored = self.arithmetic == Arithmetic.FLOAT32
        return f"int8 {'weights only' if is_stored else self.arithmetic.value}"


FLOAT32 = Scheme(Arithmetic.FLOAT32)
FLOAT16 = Scheme(Arithmetic.FLOAT16, is_stored_in_float16=True)
STORED_FLOAT16 = Scheme(Arithmetic.FLOAT32, is_stored_in_float16=True)
STORED_BYTES = Scheme(Arithmetic.FLOAT32, BYTES)
STATIC = Scheme(Arithmetic.STATIC, PAIRED_BYTES)
DYNAMIC = Scheme(Arithmetic.DYNAMIC, PAIRED_BYTES)
BY_ROWS = Scheme(Arithmetic.BY_ROWS, PAIRED_BYTES)
IN_BLOCKS = tuple(
    Scheme(Arithmetic.FLOAT32, Format(0, high, block))
    for high, block in ((15, 128), (15, 64), (15, 32), (15, 16), (255, 64))
)


@dataclass(frozen=True)
class Kernels:
    """What the target has for a type."""

    type: str
    is_cpu: bool = True
    """Whether it is onnxruntime's CPU provider."""
    is_static: bool = True
    is_dynamic: bool = True
    is_symmetric: bool = False
    widens_weights: bool = True
    """Whether it computes on constants, so that a float layer's weight may be stored narrow."""

    @classmethod
    def of(cls, type: str, options: Options) -> Self:
        policy, names = Policy(options), [runtime.name for runtime in options.runtimes]
        is_cpu, is_int8 = set(names) <= {"cpu"}, type == "int8"
        if options.unpack_weights and (not policy.takes_quantizers if is_int8 else type == "int4"):
            raise Error(f"the policy unpacks weights, which would undo {type}. Try float16.")
        has_integers = policy.takes_quantizers and set(names).isdisjoint(_WITHOUT_INTEGER_KERNELS)
        lacks_dynamic = any(policy.denies(("", op_type)) for op_type in _DYNAMIC_OPS)
        shifted = frozenset({"asymmetric", "uint8"})
        return cls(
            type,
            is_cpu,
            is_static=is_int8 and has_integers,
            is_dynamic=is_int8 and is_cpu and not lacks_dynamic,
            is_symmetric=policy.denies_form(("", "QuantizeLinear"), shifted),
            widens_weights=not options.unpack_weights,
        )
