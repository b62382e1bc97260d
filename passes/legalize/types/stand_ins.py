"""Which allowed type stands for a forbidden one."""

import onnx_ir as ir

from acdc.ir.element_types import holds_all
from acdc.ir.errors import Error
from acdc.passes.config.options import Options
from acdc.passes.policy import Policy

_T = ir.DataType
_FLOATS = (_T.FLOAT, _T.FLOAT16, _T.BFLOAT16, _T.DOUBLE)
_INTEGERS = (_T.INT32, _T.INT64)


class StandIns:
    def __init__(self, options: Options) -> None:
        self._allowed, self._approximate = options.types, options.approximate
        self._lacks_cast = Policy(options).denies(("", "Cast"))

    def forbids(self, dtype: ir.DataType | None) -> bool:
        return dtype is not None and dtype not in self._allowed

    def get(self, dtype: ir.DataType | None) -> ir.DataType | None:
        """The stand-in for a type, or None if it is allowed or nothing may stand for it."""
        found = self._best(dtype) if dtype is not None and self.forbids(dtype) else None
        return (
            None if dtype and found and is_lossy(dtype, found) and not self._approximate else found
        )

    def __getitem__(self, dtype: ir.DataType) -> ir.DataType:
        if found := self.get(dtype) if self.forbids(dtype) else dtype:
            return found
        if (best := self._best(dtype)) is None:
            raise Error(f"no allowed type can stand for {dtype.name.lower()}")
        raise Error(
            f"{best.name.lower()} is less precise than {dtype.name.lower()}: "
            "pass --approximate to accept it"
        )

    def narrows(self, dtype: ir.DataType | None) -> bool:
        """Whether a type is a float whose stand-in holds fewer numbers."""
        return dtype in _FLOATS and (new := self.get(dtype)) is not None and is_lossy(dtype, new)

    def _best(self, dtype: ir.DataType) -> ir.DataType | None:
        kinds: tuple[ir.DataType, ...]
        if dtype == _T.BOOL:
            kinds = (*_FLOATS, *_INTEGERS)
        elif dtype.is_integer() and self._lacks_cast and holds_all(_T.FLOAT, dtype):
            kinds = (*_FLOATS, *_INTEGERS)  # such codes come from floats, and go back to them
        elif dtype.is_integer():
            kinds = (*_INTEGERS, *_FLOATS)
        else:
            kinds = _FLOATS * dtype.is_floating_point()
        allowed = [kind for kind in kinds if kind in self._allowed]
        if dtype == _T.UINT32 and _T.INT64 in allowed:  # hashes use all of its bits
            return _T.INT64
        return min(allowed, key=lambda kind: is_lossy(dtype, kind), default=None)


def is_lossy(old: ir.DataType, new: ir.DataType) -> bool:
    """Whether a stand-in loses precision. Integers are taken to fit in 32 bits, as ids do."""
    is_tiny_float = old.is_floating_point() and old.bitwidth <= 8
    return not (new.is_integer() or is_tiny_float or holds_all(new, old))
