"""What `acdc rewrite` prints: what changed, and what to feed the new model."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tomli_w
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from acdc.ir import interface, walk
from acdc.ir.element_types import holds_all, rounding
from acdc.ir.errors import Check, printable, some
from acdc.ir.printer import type_text
from acdc.passes.legalize.types.stand_ins import is_lossy
from acdc.passes.report import Fit, Quantization, Report
from acdc.passes.result import Result
from acdc.runtime.folders.rewritten import FolderResult

_ROWS = 8
"""How many rows of one kind are printed in full. `--format json` has them all."""
_NEVER_OMITTED = ("value", "seed")
"""The roles of the inputs and outputs whose names a caller has to know."""
_SHORTEST_RANGE = 3
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_NUMBER_IN_A_SIZE_NAME = re.compile(r"(?<![\[,\d])\d+(?![\d\[])")
"""Exporters may name a size after its layer."""

_LONG_SIZE = re.compile(r"(?<=[\[,])[^\[\],]{49,}")
"""Exporters name some sizes by their whole formula."""

_NEED_OPSETS = {
    "denylist": "a repair",
    "fixed_cache": "the fixed cache",
    "gradients": "the backward pass",
    "head": "the new head",
    "loss": "the loss",
    "lower": "the control edges",
    "optimizer": "the update",
}
"""What each pass adds that may need a later opset."""
_ADDED_INPUTS = {
    "seeds": "the weight of each element of {}",
    "tangents": "the direction in which {} moves",
}
_ADDED_OUTPUTS = {
    "gradients": "the gradient for {}",
    "jvp": "how {} moves with the tangents",
    "hvp": "the Hessian times the tangents, for {}",
    "jacobian": "the Jacobian for {}",
    "hessian": "the Hessian for {}",
    "state": "state: the next step's {}",
}


def facts(result: Result, files: Sequence[Path]) -> dict[str, Any]:
    paths = [str(file) for file in files]
    others = {"backward": result.backward, "before": result.before, "after": result.after}
    written: dict[str, Any] = {"output": paths[-1], "files": paths}
    written |= {name: part and _interface(part.model) for name, part in others.items()}
    return written | _interface(result.model) | asdict(result.report)


def folder_facts(result: FolderResult, output: Path, files: Sequence[Path]) -> dict[str, Any]:
    models = {name: facts(part, result.files[name]) for name, part in result.parts.items()}
    written = {"output": str(output), "files": [str(file) for file in files]}
    return written | {"models": models, "warnings": result.warnings}


def print_folder_summary(result: FolderResult, output: Path, files: Sequence[Path]) -> None:
    for name, part in result.parts.items():
        print_summary(part, result.files[name])
        say("")
    others = _count(len(files) - sum(map(len, result.files.values())), "other file")
    say(f"{output} has {_count(len(result.parts), 'model')} and {others}.", "bold")
    for warning in result.warnings:
        say(f"\nNote: {warning}", "yellow")


def say(line: str, style: str = "") -> None:
    Console(highlight=False, soft_wrap=True).print(Text(printable(line), style))


def print_summary(result: Result, files: Sequence[Path]) -> None:
    report = result.report
    beside = f" (with {', '.join(file.name for file in files[:-1])})" if len(files) > 1 else ""
    say(f"Wrote {files[-1]}{beside}", "bold")
    for line in list(_changes(report)) or ["Nothing needed to change."]:
        say(f"  {line}")
    parts = {" the model before it": result.before, "": result, " the model after it": result.after}
    for whose, part in (parts | {" the backward model": result.backward}).items():
        if part is not None:
            titles = f"Feed{whose}", f"Get{whose and ' from'}{whose}"
            for title, entries in zip(titles, _interface(part.model).values(), strict=True):
                say(f"\n{title}", "bold")
                print_rows(_abridged(_folded(entries)))
    if any(file.name.endswith(".init.onnx") for file in files[:-1]):
        say("\nRun the init model once for the first state, then feed each step's state back.")
    if report.quantization:
        _print_quantization(report.quantization)
    if report.checks:
        counts = Counter(check.status for check in report.checks)
        tally = ", ".join(f"{number} {status}" for status, number in counts.items())
        say(f"\nVerified: {tally}", "bold")
        print_checks(report.checks)
        say(f"  On {report.verified_on}.")
    if fit := report.fit:
        say(f"\n{_verdict(fit)}", "bold")
        if fit.manner:
            say(f"{fit.manner}. For the real one, see docs/chips.md.")
        if len(fit.policy) == 1 and isinstance(table := fit.policy.get("target"), str):
            say(f"--target {table} gives the same file, without the runtime.")
        elif fit.policy:
            say("Save this, and give it as --target in place of the runtime, for the same file:\n")
            say(tomli_w.dumps({"policy": fit.policy}).rstrip())
    for warning in [*map(_undeclared, report.undeclared_ops), *report.warnings]:
        say(f"\nNote: {warning}", "yellow")


def _print_quantization(done: Quantization) -> None:
    say(f"\nQuantized to {done.type}, in {done.took:.0f} s", "bold")
    used, unseen = done.examples
    kind = "made-up input" if done.is_made_up else "example"
    sizes, times = map(decimal, done.bytes), (f"{x * 1000:,.2f} ms" for x in done.seconds)
    print_rows(
        [
            ("", "before", "now", ""),
            ("size", *sizes, f"{done.bytes[1] / done.bytes[0]:.2f} of it"),
            ("time", *times, f"{done.seconds[1] / done.seconds[0]:.2f} of it, on one CPU thread"),
            ("error", "", f"{done.error:.2g}", f"of {done.max_error:g} allowed, in {done.part}"),
        ]
    )
    real = ", in real float16" * (done.type == "float16")
    say(f"  Fitted on {_count(used, kind)}, and confirmed on {unseen} more{real}.")
    say(f"  Weights: {_tally(done.forms)}.")
    for reason in dict.fromkeys(done.wide.values()):
        named = some((name for name, why in done.wide.items() if why == reason), 3)
        say(f"  Computed in float32, as {reason}: {named}.")


def _verdict(fit: Fit) -> str:
    if fit.error is None:
        return f"{fit.runtime} accepts it. Numbers were not compared."
    agreement = f"a relative error of {fit.error:.1e} against onnxruntime, on {fit.inputs}"
    if not fit.random_ops:
        return f"It runs on {fit.runtime}, with {agreement}."
    return (
        f"A copy with the same stored noise on both sides, in place of {_tally(fit.random_ops)}, "
        f"runs on {fit.runtime} with {agreement}.\nThe file keeps its random ops. It ran there "
        "too, without a comparison, and each of those ops alone draws from the right distribution."
    )


def print_checks(checks: Sequence[Check]) -> None:
    """Prints every check that did not pass, and the first few that did."""
    ranked = sorted(checks, key=lambda check: check.status == "passed")
    shown = ranked[: max(_ROWS, sum(check.status != "passed" for check in checks))]
    rest = [(f"... {len(ranked) - len(shown)} more", "passed", "")] * (shown != ranked)
    print_rows([*((check.output, check.status, check.detail) for check in shown), *rest])


def sentences(report: Report) -> list[str]:
    """Returns the lines that say what changed, and then the notes."""
    lines = [*_changes(report), *map(_undeclared, report.undeclared_ops), *report.warnings]
    return [printable(line) for line in lines or ["Nothing needed to change."]]


def print_rows(rows: Iterable[Sequence[str]]) -> None:
    """Prints aligned columns that are never cut, since people copy names out of them."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=10_000, highlight=False)
    for line in console.render_lines(table, pad=False):
        console.out("".join(segment.text for segment in line).rstrip())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number} {name}" for name, number in counts.items())


def _changes(report: Report) -> Iterator[str]:
    if cut := report.partition:
        yield (
            f"This part has {math.floor(cut.share * 1000) / 10:g}% of the arithmetic. onnxruntime "
            f"runs the rest, which holds {some(cut.excluded)}. Feed each model by name."
        )
    if report.gradients:
        yield f"Added {_count(len(report.gradients), 'gradient')}."
    if report.head:
        yield f"Added a new last layer: {some(report.head)}."
    if report.loaded:
        yield f"Took in what was trained for {_count(len(report.loaded), 'weight')}."
    if report.adapters:
        yield f"Added {_count(len(report.adapters) // 2, 'adapter')}."
    if report.loss:
        against = ", against the input {target!r}" * ("target" in report.loss)
        yield f"Added the {{kind}} loss {{output!r}}{against}.".format(**report.loss)
    if report.class_axis not in (None, -1):
        yield f"Its classes lie along axis {report.class_axis}."
    if report.narrowing:
        yield str(report.narrowing)
    if report.trained:
        yield f"Each run updates {_count(len(report.trained), 'weight')}."
    if report.derivatives:
        yield f"Added {some(report.derivatives.values(), 3)}."
    for role in dict.fromkeys(report.skipped_weights.values()):
        skipped = (name for name, found in report.skipped_weights.items() if found == role)
        yield f"Skipped, each {role}: {some(skipped, 3)}."
    if report.shared_weights:
        yield f"Shared by several nodes, whose gradients add up: {some(report.shared_weights, 3)}."
    if report.state:
        yield f"Carries {_count(len(report.state), 'variable')} from step to step."
    if report.control_edges:
        yield f"Keeps effects in order with {_count(report.control_edges, 'control edge')}."
    if report.fixed_shapes:
        yield f"Fixed the sizes of {some(report.fixed_shapes)}."
    for name, text in report.pinned.items():
        yield f"Made the input {name!r} the constant {text}."
    if batching := report.batching:
        changed = f"Changed the fixed batch from {batching.before} to {report.batch}."
        yield changed if report.batch else "Each gradient has a first axis for the examples."
        for name, axis in batching.outputs.items():
            if axis != 0 and name not in report.gradients.values():
                place = "a new first axis" if axis is None else f"axis {axis}"
                yield f"{name!r} has it on {place}."
        if looped := batching.looped:
            yield f"These run in a loop, once for each row: {', '.join(looped)}."
    if report.cache_length:
        yield (
            f"The cache holds the last {report.cache_length} tokens, and ends with the latest. "
            "Feed the number of tokens so far, and no mask or positions for them."
        )
    if report.unused_inputs:
        yield f"Dropped the inputs that no output needs any more: {some(report.unused_inputs)}."
    if report.matched:
        yield f"Patterns matched: {_tally(report.matched)}."
    if report.merged_axes:
        yield f"Merged the axes of {_count(report.merged_axes, 'node')}."
    for old, new in report.converted.items():
        price = _price(ir.DataType[old.upper()], ir.DataType[new.upper()])
        yield f"Computes {old} as {new}{price}."
    for old, new in dict.fromkeys(report.retyped.values()):
        retyped = (name for name, types in report.retyped.items() if types == (old, new))
        yield f"In the interface, {old} became {new}: {some(retyped)}."
    if report.stripped:
        yield f"Stripped {_tally(report.stripped)}."
    if report.decomposed:
        yield f"Replaced {_tally(report.decomposed)}."
    if report.requantized:
        yield f"Gave {_count(report.requantized, 'quantized tensor')} a form that is allowed."
    for name, bound in report.approximated.items():
        error = (
            "no stated bound on its error" if bound is None else f"an error of at most {bound:g}"
        )
        yield f"Approximated {name}, with {error} in each element of its result."
    if report.on_cpu:
        source = "" if report.fit else ", by the target's table"
        yield f"Still on the CPU, and not the accelerator{source}: {_tally(report.on_cpu)}."
    if report.opset[0] != report.opset[1]:
        first, last = report.opset
        cause = _NEED_OPSETS.get(report.opset_raised_by or "") if first < last else None
        reason = f", for the ops of {cause}" if cause else ""
        yield f"{'Raised' if first < last else 'Lowered'} the opset from {first} to {last}{reason}."
    if report.nodes[0] != report.nodes[1]:
        yield f"Nodes: {report.nodes[0]} before, {report.nodes[1]} now."


def _price(old: ir.DataType, new: ir.DataType) -> str:
    if old == ir.DataType.BOOL:
        return ", in zeros and ones"
    if is_lossy(old, new):
        largest = f"holds none above {float(new.max):.5g}"
        return f", which rounds each value by at most {rounding(new):.1e} of itself, and {largest}"
    return ", which is exact while the values fit" * (new.is_integer() and not holds_all(new, old))


def _undeclared(op: str) -> str:
    return (
        f"Nothing describes {op}, so it always runs, in order with every other effect. Declare it "
        f'in acdc.toml under [effects."{op}"], with pure = true or its reads and writes.'
    )


def _interface(model: ir.Model) -> dict[str, list[dict[str, str]]]:
    inputs = {
        walk.name(value): ("default", "optional: its stored value is the default")
        for value in model.graph.inputs
        if value.is_initializer()
    }
    outputs = {interface.DONE: ("done", "empty; it makes every effect run")}
    for side, meanings in ((inputs, _ADDED_INPUTS), (outputs, _ADDED_OUTPUTS)):
        for table, meaning in meanings.items():
            for source, name in interface.read_table(model.metadata_props, table).items():
                side[name] = table.removesuffix("s"), meaning.format(source)
    for variable, following in interface.read_table(model.metadata_props, "state").items():
        inputs[variable] = "state", f"state: the last step's {following}"

    def entries(values: Iterable[ir.Value], roles: Mapping[str, tuple[str, str]]) -> list[Any]:
        return [
            {"name": v.name, "type": type_text(v.type, v.shape), "role": role, "meaning": meaning}
            for v in values
            for role, meaning in [roles.get(walk.name(v), ("value", ""))]
        ]

    graph = model.graph
    return {"inputs": entries(graph.inputs, inputs), "outputs": entries(graph.outputs, outputs)}


def _folded(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    """Gives one row for names that differ only by a running number, as `present.{0..29}.key`."""
    if len(entries) <= _ROWS:
        return entries
    families = defaultdict[tuple[str, ...], dict[int, dict[str, str]]](dict)
    for entry in (entry for entry in entries if entry["role"] in _NEVER_OMITTED):
        name, kind = entry["name"], _NUMBER_IN_A_SIZE_NAME.sub("", entry["type"])
        for number in _NUMBER.finditer(name):
            pattern = name[: number.start()], name[number.end() :], kind, entry["role"]
            families[pattern][int(number[0])] = entry
    replaced: dict[str, dict[str, str] | None] = {}
    for (start, end, *_), members in sorted(families.items(), key=lambda item: -len(item[1])):
        low, high = min(members), max(members)
        names = [members[number]["name"] for number in sorted(members)]
        if high - low + 1 == len(names) >= _SHORTEST_RANGE and replaced.keys().isdisjoint(names):
            first, every = f"{start}{low}", f"{start}{{{low}..{high}}}"
            meaning = members[low]["meaning"].replace(first, every)
            replaced |= dict.fromkeys(names)
            replaced[names[0]] = members[low] | {"name": every + end, "meaning": meaning}
    return [row for entry in entries if (row := replaced.get(entry["name"], entry))]


def _abridged(entries: list[dict[str, str]]) -> Iterator[tuple[str, str, str]]:
    totals, seen = Counter(entry["role"] for entry in entries), Counter[str]()
    for entry in entries:
        role = entry["role"]
        seen[role] += 1
        if totals[role] <= _ROWS or role in _NEVER_OMITTED or seen[role] <= 2:
            yield entry["name"], _LONG_SIZE.sub("...", entry["type"]), entry["meaning"]
        elif seen[role] == 3:
            yield f"... {totals[role] - 2} more like these", "", ""
