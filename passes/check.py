"""Judging files as they are, and finding out whether a rewrite would make them pass."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.build.builder import Builder
from acdc.ir.constants import Unread
from acdc.ir.errors import Error, in_file
from acdc.ir.files import load
from acdc.ir.origins import NodePath
from acdc.ir.quantized import is_code_type
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.config.options import Options
from acdc.passes.config.waivers import RULES, Waiver
from acdc.passes.context import Context
from acdc.passes.decompositions import obstacle
from acdc.passes.pipeline import Pipeline
from acdc.passes.policy import Finding, Unwanted, findings
from acdc.passes.policy.loading import one_loader
from acdc.passes.policy.preferences import preferences
from acdc.passes.policy.subject import Subject
from acdc.passes.prepare import op_names

_SUFFIXES = (".onnx", ".onnxtxt")
_REPAIRED = RULES.keys() - {"undeclared-effect"}
_OTHERS_FIRST = "rewrite would stop at other findings. Remove or waive those first"
_NOT_MENDED = "no rewrite mends that. Correct the model, or export it again"


@dataclass
class Verdict:
    file: Path
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the file could not be judged."""
    fixed: Mapping[str, Any] | None = None
    """What `--fix` did to it, as `acdc rewrite` reports that."""


@dataclass
class Audit:
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Warnings about the config."""

    @property
    def exit_code(self) -> int:
        if any(verdict.error for verdict in self.verdicts):
            return 2
        return int(any(not f.waivers for verdict in self.verdicts for f in verdict.findings))


@one_loader()
def check(
    paths: Iterable[Path],
    config: Config,
    flags: Mapping[str, Any],
    pipeline: Pipeline,
    command: Callable[[Path], str],
) -> Audit:
    """Checks each model in `paths`. `command` gives the rewrite command to suggest for a file."""
    audit, usage = Audit(), op_names.Usage()
    policies = [options_for(config, None, flags)]
    for file in dict.fromkeys(file for path in paths for file in _model_files(path)):
        policies.append(options := options_for(config, file, flags))
        audit.verdicts.append(verdict := Verdict(file))
        try:
            if file.is_dir():
                raise Error("this folder holds no *.onnx or *.onnxtxt file.")
            with in_file(file):
                model = load.load(file, weights=False)
                usage.add(model)
                found = list(findings(model, Context(options), file=file))
                verdict.findings = _with_fixes(model, file, options, found, pipeline, command(file))
        except Error as error:
            verdict.error = error.args[0]
        except Exception as error:  # a fault of acdc's on one file must not hide the others
            if os.environ.get("ACDC_TRACEBACK"):
                raise
            verdict.error = f"acdc failed on it: {type(error).__name__}: {error}"
    overridden = [Options(**override.policy) for override in config.overrides]
    for options in (*policies, *overridden, Options(waivers=config.waivers)):
        audit.warnings += usage.check(options)
    applied = [waiver for options in policies for waiver in options.waivers]
    audit.warnings = list(dict.fromkeys([*audit.warnings, *_idle(config, applied, audit)]))
    return audit


def _model_files(path: Path) -> list[Path]:
    """The models in a folder, outside its tools' folders, or else the path itself."""
    found = []
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not _is_for_tools(Path(folder, name))]
        found += [Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES)]
    return sorted(found) or [path]


def _is_for_tools(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.name in ("node_modules", "site-packages")


def _with_fixes(
    model: ir.Model,
    file: Path,
    options: Options,
    found: list[Finding],
    pipeline: Pipeline,
    command: str,
) -> list[Finding]:
    """Tries the rewrite, which edits `model`, and gives each finding its fix or its obstacle."""
    if not any(finding.rule in _REPAIRED and not finding.waivers for finding in found):
        return found
    for attempt in _readings(model, file):
        obstacles = _obstacles(attempt, options, found)
        try:
            pipeline.run(attempt, Context(options))
        except Error as error:
            rest = f"rewrite fails: {' '.join(error.args[0].split())}"
        else:
            return [one if one.waivers else replace(one, fix=command) for one in found]
    if any(obstacles.values()) or any(f.rule not in _REPAIRED and not f.waivers for f in found):
        rest = _OTHERS_FIRST
    elif all(f.rule == "unloadable" or f.waivers for f in found):
        rest = _NOT_MENDED
    return [
        replace(finding, obstacle=obstacles.get(finding.path) or rest)
        if finding.rule in _REPAIRED and not finding.waivers
        else finding
        for finding in found
    ]


def _readings(model: ir.Model, file: Path) -> Iterator[ir.Model]:
    """Yields the model, and then one with its weights: codes can prove a repair to be exact."""
    tensors = (
        value.const_value
        for graph in walk.graphs(model.graph)
        for value in graph.initializers.values()
    )
    lacks_codes = any(isinstance(t, Unread) and is_code_type(t.dtype) for t in tensors)
    yield model
    if lacks_codes:
        with suppress(Error):  # its data file need not be there
            yield load.load(file)


def _obstacles(model: ir.Model, options: Options, found: list[Finding]) -> dict[NodePath, str]:
    """For each node that no decomposition replaces, what stands in the way."""
    subject = Subject(model, Context(options))
    suspects = {finding.path for finding in found if finding.rule in Unwanted.RULES}
    if not suspects:
        return {}
    op, is_unwanted = Builder(subject.flat, subject.shapes), Unwanted(options, subject.shapes)
    preferred = preferences(options, subject.shapes)
    obstacles: dict[NodePath, str] = {}
    for node in list(walk.nodes(subject.flat.graph)):
        is_stripped = ops.matches_any(options.strip, ops.key_of(node))
        path = subject.paths.get(subject.original(node), ())
        if path in suspects and not is_stripped and is_unwanted(node):
            accepted = {"approximate": options.approximate, "break_qdq": options.break_qdq}
            if why := obstacle(op, node, is_unwanted, preferred=preferred, **accepted):
                obstacles[path] = why
    return obstacles


def _idle(config: Config, applied: list[Waiver], audit: Audit) -> Iterator[str]:
    """Yields a warning for each waiver or override that matches nothing.

    One for files that exist but were not checked is spared.
    """
    used = {w for verdict in audit.verdicts for found in verdict.findings for w in found.waivers}
    for waiver in (*config.waivers, *applied):
        if waiver not in used and (waiver in applied or not config.finds(waiver.paths)):
            yield f"{waiver} matches no finding. Correct it or remove it."
    for override in config.overrides:
        for glob in override.paths:
            if not config.finds([glob]):
                yield f"{glob!r} in [[overrides]] matches no file. Globs start at the config."
