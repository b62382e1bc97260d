"""What the name of a file or a folder says of its split: for training, validation or testing."""

import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    TEST: "test|testing|holdout|heldout|unsupervised|unlabell?ed",
    VALIDATION: "validation|valid|val|dev|eval|evaluation",
    TRAIN: "train|training",
}
"""A name with words of several splits counts as the first, so doubtful data is not trained on."""
_NAMED = re.compile(
    "|".join(rf"(?P<{split}>(?<![a-z])({w})(set|data)?(?![a-z]))" for split, w in _WORDS.items())
)


def of(name: str) -> str | None:
    found = {match.lastgroup for match in _NAMED.finditer(_lowered(name))}
    return next((split for split in _WORDS if split in found), None)


def are_splits(folders: Sequence[str]) -> bool:
    """Whether the folders are splits rather than classes, such as `bullet_train`."""
    found = {(_NAMED.sub("", _lowered(name)), of(name)) for name in folders if of(name)}
    rests, splits = {rest for rest, _ in found}, {split for _, split in found}
    differ_only_so = len(found) > len(rests)
    are_all_named = all(map(of, folders)) and (len(splits) > 1 or rests == {""})
    return differ_only_so or are_all_named or (len(folders) == 1 and splits == {TRAIN})


def _lowered(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
