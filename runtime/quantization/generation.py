"""The batches that a decoder meets as it generates, for data that has only the first inputs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, in_file
from acdc.ir.exporters import CACHE_SWITCH, MASK, POSITIONS, TOKENS
from acdc.ir.files import load
from acdc.passes.prepare.cache import own_caches
from acdc.runtime.engine import Engine, failures
from acdc.runtime.folders.folder import Folder
from acdc.runtime.quantization.examples import completed
from acdc.runtime.quantization.routes import Batch

_GENERATED = 32
_STEPS_BESIDE_A_START, _STEPS_ALONE = 1, 6
_STATES, _CACHE_POSITION = "encoder_hidden_states", "cache_position"


class _Runner:
    def __init__(self, path: Path, engine: Engine) -> None:
        self._path, self.model = path, load.load(path)
        with in_file(path):
            self._session = engine.open(self.model)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        wanted = [output.name for output in self._session.get_outputs()]
        with in_file(self._path), failures("the model fails on the examples"):
            found = self._session.run(wanted, dict(completed(batch, self.model)))
        return dict(zip(wanted, found, strict=True))


@dataclass
class Generation:
    """Makes batches with the folder's float models, so that each narrow one gets exact inputs."""

    folder: Folder
    engine: Engine

    def batches(self, path: Path, model: ir.Model, given: Batch) -> list[Batch]:
        """The batches for `model`, made of `path`, when the folder's first model gets `given`."""
        has_encoder = len(self.folder.trained) > 1
        if has_encoder and path == self.folder.trained[0]:
            return [completed(given, model)]
        whole = self._generated(given) if has_encoder else given
        is_first = path == self.folder.trained[-1] and not self._is_merged
        starts = is_first or CACHE_SWITCH in map(walk.name, model.graph.inputs)
        if is_first or not own_caches(model.graph) or TOKENS not in whole:
            return [completed(whole, model)]
        cache, length = _caches(self._first(whole)), whole[TOKENS].shape[1]
        count = _STEPS_BESIDE_A_START if starts else _STEPS_ALONE
        places = dict.fromkeys(np.linspace(length - 1, 1, count, dtype=int)) if length > 1 else ()
        steps = (_step(whole, cache, place) for place in places)
        return [completed(batch, model) for batch in (*[whole] * starts, *steps)]

    def _generated(self, given: Batch) -> Batch:
        """The decoder's inputs for the whole text that greedy decoding generates."""
        config = self.folder.config
        if (start := config.get("decoder_start_token_id")) is None:
            raise Error("config.json has no decoder_start_token_id, with which a decoder starts.")
        states, *_ = self._encoder(given).values()
        whole = {_STATES: states, TOKENS: np.full((len(states), 1), start, np.int64)}
        whole |= {f"{exporters.ENCODER}_{MASK}": given[MASK]} if MASK in given else {}
        found = self._first(_numbered(whole))
        cache = _caches(found)
        for place in range(1, _GENERATED):
            likeliest = next(iter(found.values()))[:, -1:].argmax(-1)
            whole[TOKENS] = np.concatenate([whole[TOKENS], likeliest], 1)
            if np.isin(whole[TOKENS][:, 1:], config.get("eos_token_id", ())).any(1).all():
                break
            if self._cached is None:
                found = self._first(_numbered(whole))
            else:
                found = self._cached(_step(_numbered(whole), cache, place))
                own = _caches(found).items()
                cache |= {name: x for name, x in own if not exporters.names_encoders(name)}
        return _numbered(whole)

    @cached_property
    def _encoder(self) -> _Runner:
        return _Runner(self.folder.trained[0], self.engine)

    @cached_property
    def _first(self) -> _Runner:
        return _Runner(self.folder.trained[-1], self.engine)

    @cached_property
    def _cached(self) -> _Runner | None:
        if own_caches(self._first.model.graph):
            return self._first
        return next((_Runner(path, self.engine) for path in self.folder.followers), None)

    @cached_property
    def _is_merged(self) -> bool:
        graph = load.load(self.folder.trained[-1], weights=False).graph
        return CACHE_SWITCH in map(walk.name, graph.inputs)


def _caches(outputs: Batch) -> dict[str, Any]:
    """The new caches among the outputs, by the names of the inputs that take them."""
    own = (name for name in outputs if exporters.names_new_cache(name))
    return {exporters.past_of(name): outputs[name] for name in own}


def _numbered(whole: Batch) -> Batch:
    tokens = whole[TOKENS]
    places = np.arange(tokens.shape[1], dtype=np.int64)
    numbers = {MASK: np.ones_like(tokens), POSITIONS: np.tile(places, (len(tokens), 1))}
    return {**whole, **numbers, _CACHE_POSITION: places}


def _step(whole: Batch, cache: Batch, place: int) -> Batch:
    """The inputs of the step that decodes the token at `place`, with the cache up to there."""
    found = {**whole, CACHE_SWITCH: np.array([True]), _CACHE_POSITION: np.array([place], np.int64)}
    for name, x in cache.items():
        found[name] = x if exporters.names_encoders(name) else x[:, :, :place]
    found |= {name: whole[name][:, place, None] for name in (TOKENS, POSITIONS) if name in whole}
    return found | ({MASK: whole[MASK][:, : place + 1]} if MASK in whole else {})
