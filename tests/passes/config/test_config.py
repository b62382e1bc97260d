import pytest

import acdc
from acdc.ir.effects.declarations import Declaration
from acdc.passes.config.file import find_config
from acdc.passes.config.layers import read_config

TEXT = '[policy]\ndeny = ["Einsum"]\n[effects."my::Put"]\nwrites = ["input:0"]\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("acdc.toml", TEXT.encode()),
        ("acdc.toml", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("acdc.toml", b'policy.deny = "Einsum"\neffects."my::Put" = {writes = "input: 0"}'),
        (
            "pyproject.toml",
            b"[project]\n"
            + TEXT.replace("[p", "[tool.acdc.p").replace("[e", "[tool.acdc.e").encode(),
        ),
    ],
)
def test_ordinary_spellings_read_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    options = read_config(find_config(tmp_path))
    assert options.deny == ("Einsum",)
    assert options.effects == {"my::Put": Declaration(writes=("input:0",))}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[polcy]", "Did you mean 'policy'"),
        (b"[policy]\ndenny = []", "Did you mean 'deny'"),
        (b'deny = ["Gelu"]', r"belongs under \[policy\]"),
        (b"[policy]\ndeny = [1]", "must list ops"),
        (b'[effects."my::Op"]\nwrite = ["a"]', "Did you mean 'writes'"),
        (b'[effects."my::Op"]\nwrites = ["inputs:0"]', 'Write "input:0"'),
        (b'[effects."my::Op"]\npure = "yes"', "must be true or false"),
        (b'[effects."my::Op"]\npure = true\nreads = ["a"]', "pure, and with effects too"),
        (b'policy.max_opset = "13"', "whole number, without quotes"),
        (b'policy.static_shapes = "true"', "true or false, without quotes"),
        (b'policy.types = ["fp16"]', "Did you mean 'float16'"),
        (b'policy.target = "cudda"', "Did you mean 'cuda'"),
        (b'policy.target = "acdc.toml"', "names itself"),
        (b"[policy.attributes.Conv]\ngruop = 1", "Did you mean 'group'"),
        (b"[policy.attributes.Conv]\ngroup = { maximum = 1 }", "Did you mean 'max'"),
        (b'[policy.attributes.Conv]\ngroup = ["1"]', "must list numbers"),
        (b'[[overrides]]\npath = "a"', "Did you mean 'paths'"),
        (b'[[waivers]]\nrule = "denied_op"', "Did you mean 'denied-op'"),
        (b'[[waivers]]\nrule = "rank"', "needs a reason"),
        (b'[[policy.waivers]]\nrule = "rank"', "at the top level"),
        (b"[tool.acdc-onnx.policy]", r"Did you mean \[tool.acdc\]"),
        ("\n\npolicy.deny =\xa0[]".encode(), r"line 3.*deny =\\xa0"),
        (b"[effects.my::Op]", "not valid TOML"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_remedy(tmp_path, content, message):
    (tmp_path / "acdc.toml").write_bytes(content)
    with pytest.raises(acdc.Error, match=f"acdc.toml: .*{message}"):
        read_config(tmp_path / "acdc.toml")
