"""What is proven about one value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.shapes.sizes import Monomial, Size

NO_ELEMENTS = -1


@dataclass(frozen=True, eq=False)
class Fact:
    type: ir.TypeProtocol | None = None
    shape: tuple[Size, ...] | None = None
    contents: NDArray[np.object_] | None = None
    """The elements of a small tensor: each a number, a symbolic size, or None if unknown."""
    element_rank: int | None = None
    """The rank of every tensor in a sequence or an optional, or NO_ELEMENTS."""

    @cached_property
    def dtype(self) -> ir.DataType | None:
        """The element type, if this is known to be a tensor."""
        return self.type.dtype if isinstance(self.type, ir.TensorType) else None

    @cached_property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or not all(isinstance(size, int) for size in self.shape):
            return None
        return tuple(size for size in self.shape if isinstance(size, int))

    @property
    def declared_shape(self) -> ir.Shape | None:
        """The shape as a file can state it, with symbols left open."""
        if self.shape is None:
            return None
        return ir.Shape([size if isinstance(size, int) else None for size in self.shape])

    @property
    def constant(self) -> NDArray[Any] | None:
        """The value, if every element is a known number."""
        return None if self._constant is None else self._constant.copy()

    @cached_property
    def _constant(self) -> NDArray[Any] | None:
        if self.contents is None or self.dtype is None:
            return None
        if any(item is None or isinstance(item, Monomial) for item in self.contents.flat):
            return None
        return self.contents.astype(self.dtype.numpy())

    @property
    def integers(self) -> list[int] | None:
        constant = self.constant
        return None if constant is None else [int(item) for item in constant.flat]
