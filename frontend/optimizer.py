"""`Optimizer`: the training step's own formulas, applied to variables."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from acdc.frontend import mode, nests
from acdc.frontend.function import function
from acdc.frontend.scope import current_scope
from acdc.frontend.tensor import Tensor, tensor
from acdc.frontend.variable import Variable
from acdc.ir import names
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import checkpoint
from acdc.passes.training import optimizers

_Slots = dict[int, tuple[Variable, dict[str, Variable]]]
"""Each variable and its slots, by its id. The variable is kept so that the id stays its own."""


class Optimizer:
    """`Optimizer("adam", lr=1e-3)`. It has slots for each variable, in each outermost Graph."""

    def __init__(self, name: str, **settings: float) -> None:
        self._formula = optimizers.named(name, **settings)
        self._eager: _Slots = {}
        self._in_graphs: WeakKeyDictionary[mode.Tracer, _Slots] = WeakKeyDictionary()
        self._update = function(self._trace_update)

    def apply(self, gradients: Any, variables: Any, lr: Any = None) -> None:
        """Takes one step. `gradients` is nested as `variables` is; None skips a variable."""
        pairs = zip(nests.leaves_like(variables, gradients), nests.leaves(variables), strict=True)
        given = [(tensor(g, v.dtype), v) for g, v in pairs if g is not None]
        for g, variable in given:
            sizes = zip(g.shape, variable.shape, strict=False)
            if g.ndim != variable.ndim or any(n not in (None, m) for n, m in sizes):
                raise Error(
                    f"{mode.site()}: the variable {variable.name!r} has the shape "
                    f"{variable.shape}, but its gradient {g.shape}."
                )
        self._update(given, tensor(self._formula.lr if lr is None else lr, np.float64))

    def save(self, path: str | os.PathLike[str], variables: Any) -> None:
        """Write these variables, their slots and their step counts, as safetensors."""
        checkpoint.write(
            Path(path), {name: np.array(v._content()) for name, v in self._state(variables)}
        )

    def restore(self, path: str | os.PathLike[str], variables: Any) -> None:
        saved, state = checkpoint.read(Path(path)), dict(self._state(variables))
        for name in filter(optimizers.may_be_absent, state):
            saved.setdefault(name, np.zeros(state[name].shape, state[name].dtype))
        found = {name: (array.dtype, array.shape) for name, array in saved.items()}
        if unfit := [name for name, v in state.items() if found.get(name) != (v.dtype, v.shape)]:
            with in_file(path):
                raise Error(f"it holds nothing that fits {some(unfit)}. Is it another run's?")
        for name, variable in state.items():
            variable._store(saved[name])

    def _state(self, variables: Any) -> Iterator[tuple[str, Variable]]:
        namer = names.Namer()
        for variable in nests.leaves(variables):
            yield (name := namer.fresh(variable.name)), variable
            yield from ((f"{name}.{kind}", slot) for kind, slot in self._slots(variable).items())

    def _slots(self, variable: Variable) -> dict[str, Variable]:
        graph = mode.current().outermost
        known = self._eager if graph is None else self._in_graphs.setdefault(graph, {})
        if id(variable) not in known:
            zeros = np.zeros(variable.shape, np.promote_types(variable.dtype, np.float32))
            kinds = self._formula.slots_for(variable.dtype.itemsize)
            initial = {"step_count": np.int64(0), **dict.fromkeys(kinds, zeros)}
            with mode.init_scope():
                slots = {
                    k: variable._companion(x, f"{variable.name}.{k}") for k, x in initial.items()
                }
            known.setdefault(id(variable), (variable, slots))
        return known[id(variable)][1]

    def _trace_update(self, pairs: list[tuple[Tensor, Variable]], lr: Tensor) -> None:
        scope = current_scope()
        assert scope is not None
        for g, variable in pairs:
            count, *slots = self._slots(variable).values()
            given = list(map(scope.value_of, (lr, count.assign_add(1), variable, g, *slots)))

            def update(op: Builder, given: list[Any] = given) -> list[Expr]:
                rate, step, w, gradient, *kept = map(op, given)
                return self._formula.step(op, rate, optimizers.Count(op, step), w, gradient, kept)

            for target, value in zip((variable, *slots), scope.build(update), strict=True):
                target.assign(value)
