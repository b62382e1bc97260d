"""Reading one config file."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import iglob
from pathlib import Path
from typing import Any, NamedTuple, Self

from acdc.ir.effects.declarations import Declaration
from acdc.ir.errors import Error, did_you_mean, in_file
from acdc.passes.config.keys import KEYS
from acdc.passes.config.runtime import Runtime
from acdc.passes.config.values import check_keys, names, read_value
from acdc.passes.config.waivers import RULES, Waiver

_TABLES = ("effects", "policy", "overrides", "waivers", "runtime")


class Override(NamedTuple):
    paths: tuple[str, ...]
    policy: Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    effects: Mapping[str, Declaration] = field(default_factory=dict)
    policy: Mapping[str, Any] = field(default_factory=dict)
    overrides: tuple[Override, ...] = ()
    waivers: tuple[Waiver, ...] = ()
    runtime: Runtime | None = None

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            return cls()
        with in_file(path):
            document = _own_part(_parse(path), path)
            check_keys(document, _TABLES, "at the top level")
            effects, runtime = _table(document, "effects"), _table(document, "runtime")
            return cls(
                path,
                {op: _declaration(op, entries) for op, entries in effects.items()},
                read_policy(_table(document, "policy"), "[policy]"),
                tuple(map(_override, _tables(document, "overrides"))),
                tuple(map(_waiver, _tables(document, "waivers"))),
                Runtime.read(runtime, path.parent) if runtime else None,
            )

    @property
    def folder(self) -> Path:
        return Path() if self.path is None else self.path.parent

    def selects(self, globs: Iterable[str], model: Path | None) -> bool:
        """Whether a glob names the model, or a folder above it."""
        if model is None:
            return False
        # Links to folders are followed. The model keeps its own name, also where it is a link.
        parts = (model.parent.resolve() / model.name).parts
        return any(_matches(self._anchored(glob), parts) for glob in globs)

    def finds(self, globs: Iterable[str]) -> bool:
        """Whether a glob names something that exists."""
        patterns = (str(Path(*self._anchored(glob))) for glob in globs)
        return any(any(iglob(one, recursive=True, include_hidden=True)) for one in patterns)  # noqa: PTH207

    def _anchored(self, glob: str) -> tuple[str, ...]:
        written = Path(glob.replace("\\", "/"))
        parts = [] if written.is_absolute() else list(self.folder.resolve().parts)
        parts = [re.sub(r"[*?[]", r"[\g<0>]", part) for part in parts]
        for part in written.parts:
            parts = parts[:-1] if part == ".." else [*parts, part]
        return tuple(parts)


def _matches(glob: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    if not glob or not parts:
        return not glob
    if glob[0] == "**":
        return _matches(glob[1:], parts) or _matches(glob, parts[1:])
    return fnmatchcase(parts[0], glob[0]) and _matches(glob[1:], parts[1:])


def find_config(folder: Path) -> Path | None:
    candidates = (folder / "acdc.toml", folder / "pyproject.toml")
    return next((path for path in candidates if path.is_file()), None)


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        hint = did_you_mean(str(path), (str(p) for p in path.parent.glob("*.toml*") if p != path))
        raise Error(f"cannot read it: {error.strerror}.{hint}") from error
    except UnicodeDecodeError as error:
        raise Error("it is not UTF-8, which TOML requires. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # In ASCII, so that a curly quote or a no-break space shows.
        at = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(at[1]) - 1][:100]) if at else ""
        raise Error(
            f"it is not valid TOML: {error}{line}. Put text in straight quotes, op names in "
            'headers too: [effects."my.domain::Op"]. Write true in lower case, and paths with /.'
        ) from error


def _own_part(document: dict[str, Any], path: Path) -> dict[str, Any]:
    if path.name != "pyproject.toml" and "tool" not in document:
        return document
    tools = _table(document, "tool")
    for name, table in tools.items():
        is_like_ours = isinstance(table, dict) and not table.keys().isdisjoint(_TABLES)
        if name != "acdc" and is_like_ours and did_you_mean(name, ["acdc", "acdc-onnx"]):
            raise Error(f"acdc does not read [tool.{name}]. Did you mean [tool.acdc]?")
    for name in (*_TABLES, "acdc"):
        if name in document:
            wanted = "tool.acdc" if name == "acdc" else f"tool.acdc.{name}"
            raise Error(f"acdc does not read [{name}] in a file of [tool] tables. Use [{wanted}].")
    return _table(tools, "acdc")


def _table(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    table = document.get(key, {})
    if not isinstance(table, dict):
        raise Error(f"{key!r} must be a table. Write [{key}] above its entries.")
    return table


def _tables(document: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    given = document.get(key, [])
    tables = given if isinstance(given, list) else [given]
    if not all(isinstance(table, dict) for table in tables):
        raise Error(f"{key!r} must be tables. Write [[{key}]] above each.")
    return tables


def read_policy(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    table = {key.replace("-", "_"): value for key, value in table.items()}  # as the flag is spelt
    for key in table.keys() & _TABLES:
        raise Error(f"{key!r} does not belong in {where}. Give it a table at the top level.")
    check_keys(table, KEYS, f"in {where}")
    return {key: read_value(key, value, f"{key!r} in {where}") for key, value in table.items()}


def _override(table: dict[str, Any]) -> Override:
    paths = names(table.pop("paths", []), "'paths' in [[overrides]]", "globs")
    if "policy" in table:
        raise Error("[[overrides]] takes the keys of [policy] directly, beside 'paths'.")
    if not paths:
        hint = " Did you mean 'paths'?" if did_you_mean("paths", table) else ""
        raise Error(f'each of [[overrides]] needs paths, as in paths = ["mobile/*.onnx"].{hint}')
    return Override(paths, read_policy(table, "[[overrides]]"))


def _waiver(table: Mapping[str, Any]) -> Waiver:
    check_keys(table, ("rule", "reason", "paths", "op", "node"), "in [[waivers]]")
    rule, reason = table.get("rule", ""), table.get("reason")
    if not isinstance(rule, str) or rule not in RULES:
        hint = did_you_mean(str(rule), RULES) or f" The rules are {', '.join(RULES)}."
        raise Error(f"each of [[waivers]] needs one known rule, not {rule!r}.{hint}")
    if not isinstance(reason, str) or not reason.strip():
        raise Error(f'the waiver of {rule} needs a reason, as in reason = "runs on the CPU".')
    scopes = {
        key: names(table[key], f"{key!r} in [[waivers]]", "globs")
        for key in table.keys() - {"rule", "reason"}
    }
    for key in (key for key, globs in scopes.items() if not globs):
        raise Error(f"{key!r} in the waiver of {rule} is empty. Leave it out to waive everything.")
    return Waiver(rule, reason.strip(), **scopes)


def _declaration(op: str, entries: object) -> Declaration:
    if isinstance(entries, dict) and any(isinstance(value, dict) for value in entries.values()):
        raise Error(
            f'[effects.{op}] holds a table. Quote the whole name: [effects."my.domain::Op"].'
        )
    return Declaration.parse(op.strip(), entries)
