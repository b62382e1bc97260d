"""Joins the page's data, style and scripts into one HTML file."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template

from acdc.ir.errors import printable
from acdc.ir.files.atomic import staging

_SCRIPTS = (
    *("layout", "graphs", "lineage", "changes", "names", "elements"),
    *("list", "picture", "details", "passes", "address", "page"),
)
"""They are joined into one script, in this order."""


def write(path: Path, title: str, facts: Mapping[str, object]) -> None:
    style, script = _asset("page.css"), "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    text = Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without "<", no name can end the script element or open a comment in it.
        facts=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
    )
    with staging(path) as folder:
        (folder / path.name).write_bytes(text.encode())


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """The page's content security policy admits only the style and the script with this hash."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
