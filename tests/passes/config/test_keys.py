"""One row of the table makes a key work everywhere."""

import inspect

import pytest

import acdc
from acdc.cli.main import main
from acdc.passes.config.file import Config
from acdc.passes.config.keys import KEYS
from acdc.passes.config.layers import options_for
from acdc.passes.config.options import Options

VALUES = {"types": '"float"', "target": '"cpu"', "attributes": "{ Conv = { group = 1 } }"}
BY_DEFAULT = {(): '"Erf"', None: "13", False: "true"}


@pytest.mark.parametrize("name", KEYS)
def test_what_a_target_says_holds(name, tmp_path):
    value = VALUES.get(name) or BY_DEFAULT[KEYS[name].kind.default]
    (target := tmp_path / "board.toml").write_text(f"[policy]\n{name} = {value}")
    options = options_for(Config(), None, {"target": target})
    held = {"allow": "allow_lists", "target": "runtimes"}.get(name, name)
    assert getattr(options, held) != getattr(Options(), held)


def test_each_flag_of_rewrite_is_a_keyword():
    flags = {option.name for option in main.commands["rewrite"].params}
    assert {name for name, key in KEYS.items() if key.help} <= flags
    of_the_command = {"models", "output", "plugins", "passes", "output_format"}
    assert flags - of_the_command <= inspect.signature(acdc.rewrite).parameters.keys()
