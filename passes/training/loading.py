"""`--load`: puts what was trained into the model that it was trained from."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from acdc.ir import functions, names
from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import checkpoint
from acdc.passes.context import Context, Factors
from acdc.passes.training import held, lora, optimizers, peft
from acdc.passes.training.modes import switch_to_inference
from acdc.passes.weights import ties
from acdc.passes.weights.stores import Store, name_apart, stores

RUN, POOLING = "acdc.run", "acdc.pooling"
"""The notes of a checkpoint that say which run it is, and what its head reads."""
BEST = "acdc.best/"
"""In a checkpoint, it stands before the names of the best epoch's weights."""

_RENAMED = re.compile(r"_\d+$")  # a step gives a weight another name when it needs that one


def load(model: ir.Model, context: Context) -> None:
    """Loads weights and merges adapters. Those that go on training are left to the pass `lora`."""
    options, wanted = context.options, context.options.preparation
    functions.inline(model)
    names.settle(model)
    name_apart(model)
    path = Path(wanted.load or "")
    changed: list[str] = []
    if path.name == peft.WEIGHTS or path.is_dir():
        adapters = peft.read(path if path.is_dir() else path.parent, model)
        with in_file(path):
            held.check_absent(model, adapters.values())
    else:
        changed, adapters = _take_state(model, path, context)
    if wanted.lora:
        going_on = {adapter.weight for adapter in lora.adapters(model, wanted.lora)}
    else:
        trains_all = options.update.optimizer and not options.gradient.wrt
        going_on = set(adapters) if trains_all else set()
    with in_file(path):
        found = lora.adapters(model, list(map(glob.escape, adapters)))
        fitted = {one: one.fitted(adapters[one.weight]) for one in found if one.weight in adapters}
    lora.merge(model, {one: x for one, x in fitted.items() if one.weight not in going_on})
    context.loaded = {name: factors for name, factors in adapters.items() if name in going_on}
    context.report.loaded = [*changed, *adapters]
    if not options.gradient.grad:
        switch_to_inference(model)


def _take_state(
    model: ir.Model, path: Path, context: Context
) -> tuple[list[str], dict[str, Factors]]:
    """Writes a checkpoint's weights into the model. Returns their names, and its adapters."""
    state, notes = checkpoint.read(path), checkpoint.notes(path)
    wanted, named = context.options.preparation, {name.split(held.MARK)[0] for name in state}
    # A state holds a tied embedding once, as the table.
    found_ties = ties.declared(model, context.path, state)
    ties.tie(model, (copy for copy in found_ties if copy.value.name not in named))
    places = {store.name: store for store in stores(model)}
    own = {
        name: array
        for name, array in state.items()
        if name in places or not optimizers.is_bookkeeping(name, state)
    }
    factors = {
        name: found for name in own if name not in places and (found := held.FACTOR.fullmatch(name))
    }
    weights = {name: array for name, array in own.items() if name not in factors}
    with in_file(path):
        if not own:
            raise Error("it holds no weights.")
        # A run's model has the adapters of the last step, or those of the best epoch.
        best = {name: array for name, array in state.items() if name.startswith(BEST)}
        for arrays in (own, best):
            held.check_absent(model, held.factors_in(arrays).values())
        pooling = notes.get(POOLING, "mean" if RUN in notes else None)
        if wanted.head and pooling not in (None, wanted.pooling or "mean"):
            raise Error(f"its head has another pooling. Give --pooling {pooling}.")
        strangers = [name for name in weights if _place(name, places) is None]
        strangers += [name for name, found in factors.items() if found[1] not in places]
        if strangers:
            hint = "Give the same --head." if strangers[0].startswith("head.") else ""
            raise Error(
                f"it holds {some(strangers, 3)}, which the model lacks. "
                f"{hint or 'Name the model that it was trained from.'}"
            )
        for name, array in weights.items():
            store = _place(name, places)
            assert store is not None
            if array.shape != store.tensor.shape.numpy():
                raise Error(
                    f"its {name!r} has the shape {list(array.shape)}, not {store.tensor.shape}."
                )
            store.write(array.astype(store.tensor.dtype.numpy(), copy=False))
        adapters = held.factors_in({name: own[name] for name in factors})
        for weight in (found[1] for found in factors.values() if found[1] not in adapters):
            raise Error(
                f"it has only half of the adapter of {weight!r}. Use `train --adapters`' file."
            )
        return list(weights), adapters


def _place(name: str, places: Mapping[str, Store]) -> Store | None:
    return places.get(name) or places.get(_RENAMED.sub("", name))
