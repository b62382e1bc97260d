"""The reports of `acdc check`. Names come from users' files, and stay text in each format."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from acdc.ir import ops
from acdc.ir.errors import printable
from acdc.passes.check import Audit
from acdc.passes.config.waivers import RULES
from acdc.passes.policy import Finding

_SHOWN = 3
"""How many of a cause's places, and of its obstacles, the text lists."""
_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# What a workflow command must have escaped.
_IN_MESSAGE, _IN_PROPERTY = "%\r\n", "%\r\n:,"


def _text(audit: Audit) -> str:
    def lines() -> Iterator[str]:
        for verdict in audit.verdicts:
            if verdict.error:
                yield f"{verdict.file}: error: {verdict.error}"
            for group in _by_cause(verdict.findings):
                yield from _group_lines(verdict.file, group)
            for fix in {found.fix for found in verdict.findings if found.fix}:
                yield f"  fix for this file: {fix}"
        groups = (group for verdict in audit.verdicts for group in _by_cause(verdict.findings))
        if any(len(group) > _SHOWN for group in groups):
            yield "With --format json, every finding is listed."
        if any(found.fix for verdict in audit.verdicts for found in verdict.findings):
            yield "With --fix, those files are rewritten in place."
        yield from (f"warning: {warning}" for warning in audit.warnings)
        yield _tally(audit)

    return "\n".join(map(_one_line, lines()))


def _by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for found in findings:
        groups[found.rule, found.cause, found.waivers].append(found)
    return list(groups.values())


def _group_lines(file: Path, group: Sequence[Finding]) -> Iterator[str]:
    """Yields one cause with its first places, and then why it is waived or cannot be repaired."""
    first = group[0]
    if len(group) == 1:
        yield f"{file}: {first.rule} at {first.where}: {first.reason}"
    else:
        yield f"{file}: {first.rule} at {len(group)} places: {first.cause}"
        for found in group[:_SHOWN]:
            yield f"  at {found.where}" + f": {found.reason}" * (found.reason != found.cause)
        if len(group) > _SHOWN:
            yield f"  and {len(group) - _SHOWN} more"
    yield from (f"  waived: {waiver.reason}" for waiver in first.waivers)
    obstacles = Counter(found.obstacle for found in group if found.obstacle).most_common()
    for obstacle, count in obstacles[:_SHOWN]:
        yield f"  no fix{f' for {count} of them' * (count < len(group))}: {obstacle}"
    if rest := sum(count for _, count in obstacles[_SHOWN:]):
        yield f"  no fix for {rest} of them, for other reasons"


def _json(audit: Audit) -> str:
    def finding(found: Finding) -> dict[str, Any]:
        return {
            "rule": found.rule,
            "node": found.where,
            "op": None if found.node is None else ops.name_of(found.node),
            "reason": found.reason,
            "fix": found.fix,
            "obstacle": found.obstacle,
            "waived": found.waivers[0].reason if found.waivers else None,
        }

    files = [
        {
            "file": str(v.file),
            "error": v.error,
            "findings": list(map(finding, v.findings)),
            "fixed": v.fixed,
        }
        for v in audit.verdicts
    ]
    facts = {"files": files, "warnings": audit.warnings, "exit": audit.exit_code}
    return json.dumps(facts, indent=2)


def _github(audit: Audit) -> str:
    def escaped(text: str, special: str) -> str:
        return re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", text)

    def command(level: str, lines: list[str], **properties: str) -> str:
        listed = ",".join(
            f"{k}={escaped(printable(v), _IN_PROPERTY)}" for k, v in properties.items()
        )
        return f"::{level} {listed}::" + escaped("\n".join(map(_one_line, lines)), _IN_MESSAGE)

    commands = []
    for verdict in audit.verdicts:
        file = _from_here(verdict.file).as_posix()
        if verdict.error:
            commands.append(command("error", [f"{file}: {verdict.error}"], file=file, title="acdc"))
        for found in verdict.findings:
            level = "notice" if found.waivers else "error"
            lines = [f"{file}: {found.where}: {found.reason}", *_remarks(found)]
            commands.append(command(level, lines, file=file, title=f"acdc {found.rule}"))
    commands += [command("warning", [warning], title="acdc") for warning in audit.warnings]
    return "\n".join([*commands, _tally(audit)])


def _sarif(audit: Audit) -> str:
    def message(*lines: str) -> dict[str, str]:
        """In SARIF, braces hold a placeholder and `[text](target)` is a link."""
        texts = (re.sub(r"[{}]", r"\g<0>\g<0>", _one_line(line)) for line in lines)
        escaped = (re.sub(r"[][\\]", r"\\\g<0>", text) if "](" in text else text for text in texts)
        return {"text": "\n".join(escaped)}

    def location(file: Path) -> dict[str, Any]:
        path = _from_here(file)
        uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
        # A model has no lines, but GitHub shows no result without one.
        return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}

    seen = Counter[tuple[Path, str]]()

    def result(file: Path, found: Finding) -> dict[str, Any]:
        identity = hashlib.sha256(ascii((found.rule, found.path)).encode()).hexdigest()
        seen[file, identity] += 1
        # GitHub tells findings apart by this one alone, and would else derive it from line 1.
        line_hash = f"{identity[:16]}:{seen[file, identity]}"
        node = {"logicalLocations": [{"fullyQualifiedName": found.where}]}
        return {
            "ruleId": found.rule,
            "ruleIndex": list(RULES).index(found.rule),
            "level": "error",
            "message": message(f"{found.where}: {found.reason}", *_remarks(found)),
            "locations": [location(file) | node],
            "partialFingerprints": {"nodePath/v1": identity, "primaryLocationLineHash": line_hash},
            "suppressions": [
                {"kind": "external", "status": "accepted", "justification": reason}
                for reason in dict.fromkeys(waiver.reason for waiver in found.waivers)
            ],
        }

    rules = [{"id": rule, "shortDescription": {"text": text}} for rule, text in RULES.items()]
    invocation = {
        "executionSuccessful": audit.exit_code < 2,
        "exitCode": audit.exit_code,
        "toolExecutionNotifications": [
            {"level": "error", "message": message(v.error), "locations": [location(v.file)]}
            for v in audit.verdicts
            if v.error
        ],
        "toolConfigurationNotifications": [
            {"level": "warning", "message": message(warning)} for warning in audit.warnings
        ],
    }
    results = [result(v.file, found) for v in audit.verdicts for found in v.findings]
    run = {
        "tool": {"driver": {"name": "acdc", "version": version("acdc-onnx"), "rules": rules}},
        "invocations": [invocation],
        # GitHub ignores suppressions, and would show a waived finding as open.
        "results": [one for one in results if not one["suppressions"]],
        "properties": {"waived": [one for one in results if one["suppressions"]]},
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


FORMATS: dict[str, Callable[[Audit], str]] = {
    "text": _text,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}


def _remarks(found: Finding) -> Iterator[str]:
    yield from (f"waived: {waiver.reason}" for waiver in found.waivers)
    if found.fix:
        yield f"fix: {found.fix}"
    if found.obstacle:
        yield f"no fix: {found.obstacle}"


def _tally(audit: Audit) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number or 'no'} {noun}{'s' * (number != 1)}"

    every = [found for verdict in audit.verdicts for found in verdict.findings]
    waived = sum(bool(found.waivers) for found in every)
    unread = sum(verdict.error is not None for verdict in audit.verdicts)
    parts = [
        f"{count(len(audit.verdicts) - unread, 'file')} checked",
        count(len(every) - waived, "finding"),
        *[f"{waived} waived"] * bool(waived),
        *[f"{count(unread, 'file')} not checked"] * bool(unread),
    ]
    return ", ".join(parts)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _from_here(file: Path) -> Path:
    """Makes a path relative to the working folder, which in CI is the repository's root."""
    return file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
