"""The files of one split, in a folder such as a data set from the Hugging Face Hub."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import texts
from acdc.runtime.readers import packed, splits
from acdc.runtime.readers.request import blamed, library

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog|requirements|dataset[_-](infos?|dict|metadata))\..*"
    r"|state\.json",
    re.IGNORECASE,
)
_NUMBERING = re.compile(r"[0-9a-f]{8,}(-[0-9a-f]{4,})*|\d+")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_REMEDY = "Name the files themselves. --data may repeat."


def is_about_the_data(file: Path) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(file.name))


def chosen(folder: Path, files: Sequence[Path], split: str) -> list[Path]:
    """Selects the files of one split. `files` and the result are relative to the folder."""
    groups = _by_card(folder, files) or _by_name(files)
    kinds = {name: splits.of(name) for name in groups}
    if split != splits.TRAIN and splits.TRAIN not in kinds.values() and len(groups) == 1:
        found = list(groups)
    elif any(kinds.values()):
        found = [name for name, kind in kinds.items() if kind == split]
    else:
        found = list(groups)
    if len(found) != 1:
        examples = some(groups[name][0].as_posix() for name in found or groups)
        doubt = f"{examples} could each start the data"
        raise Error(f"{doubt if found else f'it has no {split} split, only {examples}'}. {_REMEDY}")
    return groups[found[0]]


def _by_name(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups shards by folder and suffix, or by name apart from numbers if it names a split."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        name = _NUMBERING.sub("#", file.name) if splits.of(file.name) else f"*{packed.suffix(file)}"
        groups.setdefault((file.parent / name).as_posix(), []).append(file)
    return groups


def _by_card(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups the files by split as the README's front matter does, if it lists them."""
    if not (card := folder / "README.md").is_file():
        return {}
    with texts.opened(card) as file:
        head = _FRONT_MATTER.match(file.read())
    if head is None or "data_files" not in head[1]:
        return {}
    yaml = library("yaml")
    with in_file(card), blamed("cannot tell the splits from its `configs`"):
        config = _default(yaml.safe_load(head[1])["configs"])
        root, groups = PurePosixPath(config.get("data_dir", "")), {}
        for name, globs in _globs(config["data_files"]).items():
            whole = [str(root / glob).replace("**/", "*") for glob in globs]
            groups[name] = [f for f in files if any(fnmatchcase(f.as_posix(), g) for g in whole)]
    return {name: found for name, found in groups.items() if found}


def _default(configs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    marked = [one for one in configs if one.get("default") or one.get("config_name") == "default"]
    if len(found := marked or configs) != 1:
        names = some(str(one.get("config_name")) for one in found)
        raise Error(f"{names} are data sets of their own. Give --data the folder or files of one.")
    return found[0]


def _globs(listed: Any) -> dict[str, list[str]]:
    """The glob patterns of each split. Those that are listed without one are for training."""
    if isinstance(listed, list) and isinstance(listed[0], dict):
        listed = {entry["split"]: entry["path"] for entry in listed}
    by_split = listed if isinstance(listed, dict) else {splits.TRAIN: listed}
    return {str(name): [x] if isinstance(x, str) else x for name, x in by_split.items()}
