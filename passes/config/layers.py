"""The options for one model: [policy], then its overrides, then flags, within each target."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error, did_you_mean, in_file
from acdc.passes.config.file import Config, read_policy
from acdc.passes.config.keys import KEYS, flag, union
from acdc.passes.config.options import Options
from acdc.passes.config.values import read_value
from acdc.passes.targets import shipped


def read_config(path: Path, model: Path | None = None) -> Options:
    return options_for(Config.read(path), model, {})


def options_for(
    config: Config, model: Path | None, flags: Mapping[str, Any], outer: tuple[Path, ...] = ()
) -> Options:
    """Merges a config and flags into one model's options. A flag of None or False is ignored."""
    settings = dict(config.policy)
    for override in config.overrides:
        if config.selects(override.paths, model):
            limits = (*settings.get("attributes", ()), *override.policy.get("attributes", ()))
            latest = {(limit.op, limit.attribute): limit for limit in limits}
            settings |= {**override.policy, "attributes": tuple(latest.values())}
    with in_file(config.path):
        targets = [_target(config.folder, n, model, outer) for n in settings.pop("target", ())]
    for key, given in flags.items():
        if given is None or given is False:
            continue
        value = _as_tuple(given, key) if Options().flag(key) == () else given
        value = read_value(key, value, flag(key)) if key in KEYS else value
        if key == "target":
            targets += [_target(Path(), name, model, outer) for name in value]
        else:
            settings[key] = settings.get(key, ()) + value if isinstance(value, tuple) else value
    waivers = (w for w in config.waivers if not w.paths or config.selects(w.paths, model))
    options = Options(effects=config.effects, waivers=tuple(waivers)).with_flags(**settings)
    if runtime := config.runtime:
        opset = runtime.kernels.max_opset if runtime.kernels else None
        targets.append(Options(runtimes=(runtime,), max_opset=opset))
    return reduce(_within, targets, options)


def _as_tuple(given: Any, key: str) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    items = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in listed)
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise Error(f"{flag(key)} takes strings, not {wrong[0]!r}.")
    return items


def _target(folder: Path, name: str, model: Path | None, outer: tuple[Path, ...]) -> Options:
    known = shipped()
    path = known.get(name.lower().removesuffix("executionprovider"), folder / name)
    if path.suffix.lower() != ".toml":
        files = (file.name for file in folder.glob("*.toml"))
        raise Error(
            f"unknown target {name!r}.{did_you_mean(name, [*known, *files])} "
            f"A target is {', '.join(known)}, or a config file, FILE.toml."
        )
    if path.resolve() in outer:
        raise Error(f"the target {str(path)!r} names itself as a target. Remove that line.")
    config = Config.read(path)
    if not config.policy and not config.runtime:
        raise Error(f"the target {str(path)!r} has no [policy]. Say there what it can run.")
    return options_for(config, model, {}, (*outer, path.resolve()))


def with_policy(options: Options, table: Mapping[str, Any]) -> Options:
    """Restricts the options further, as a target's file with this [policy] would."""
    return _within(options, options_for(Config(policy=read_policy(table, "[policy]")), None, {}))


def _within(own: Options, target: Options) -> Options:
    """Merges a target into the options, so that no config or flag can loosen its demands."""
    return replace(
        own,
        allow_lists=(*own.allow_lists, *target.allow_lists, *filter(None, [target.allow])),
        effects={**target.effects, **own.effects},
        runtimes=union(own.runtimes, target.runtimes),
        waivers=union(own.waivers, target.waivers),
        **{n: key.kind.within(getattr(own, n), getattr(target, n)) for n, key in KEYS.items()},
    )
