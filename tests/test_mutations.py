"""Damaged input ends in success or in one clean error, and never in a partial file.

ACDC_MUTATIONS=10000 tries that many inputs in all. A case is made from its kind and number alone.
"""

import os
import random
import signal
import traceback
from functools import cache
from pathlib import Path

import kit
import mutations
import numpy as np
import oddities
import onnx
import pytest
from click.testing import CliRunner
from programs import Program

import acdc
from acdc.cli.main import main

TOTAL = int(os.environ.get("ACDC_MUTATIONS", 300))
CPU_SECONDS = 20  # for one case, which takes a few hundredths

NETWORK = """g (float[N, 1, 4, 4] x) => (float[N, 2] y)
    <float[2, 1, 2, 2] k = {1, 2, 3, 4, 5, 6, 7, 8},
    float[2] b = {1, 2}, int64[2] flat = {0, -1}, float[2, 2] w = {1, 2, 3, 4}, int64[1] one = {1},
    int64[1] zero = {0}, int64[4] pads = {0, 1, 0, 1}, int64[2] picks = {1, 2}> {
    c = Conv<strides = [1, 1], pads = [0, 0, 0, 0], group = 1>(x, k, b)
    p = MaxPool<kernel_shape = [3, 3]>(c)  r = Reshape(p, flat)
    n = LayerNormalization<axis = -1>(r, b)
    e = Einsum<equation = "ij,jk->ik">(n, w)  d = Pad(e, pads)  g = Gather<axis = 1>(d, picks)
    s = Slice(g, zero, one, one)  shape = Shape(g)  t = Expand(s, shape)  u = Softsign(t)
    m = Gemm<transB = 1>(u, w, b)  y = Softmax<axis = 1>(m) }"""
STATEFUL = """g (float[2] x) => (float[2] y)
    <float[2] v = {1, 2}, float[2] w = {3, 4}, bool ok = {1}> {
    old = acdc.Read(v)  = acdc.AssignAdd(v, x)  = acdc.Assert<message = "no">(ok)
    = my.Log<name = "a">(x)  h = Mul(old, x)  i = Mul(h, w)  y = Softsign(i) }"""
CONFIG = """[effects."my::Log"]
writes = ["attribute:name", "log"]
reads = ["input:0"]
ordered = true
[effects."my::Other"]
pure = true
[policy]
deny = ["Softsign", "com.microsoft::*"]
allow = []
strip = ["Dropout"]
unordered = ["acdc::Assert"]
max_opset = 21
max_rank = 4
"""
COMMANDS = [
    "rewrite {} -o out.onnx",
    "rewrite {} -o out.onnx --grad y --wrt x",
    "rewrite {} -o out.onnx --grad y --wrt x",
    "rewrite {} -o out.onnx --grad y --seed ones --deny Softsign",
    "rewrite {} -o out.onnx --deny Softsign --format json",
    "rewrite {} -o out.onnx --simplify",
    "rewrite {} -o out.onnx --types float16,int32 --approximate --max-rank 2",
    "rewrite {} -o out.onnx --shape batch=2 --outputs y --static-shapes",
    "show {}",
    "show {} --html out.html",
    "check {} --deny Softsign --static-shapes",
]


class HangError(BaseException):
    pass


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    def give_up(*_):
        raise HangError

    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGVTALRM, give_up)
    yield
    signal.signal(signal.SIGVTALRM, before)


@cache
def models():
    odd = [build() for build in oddities.ODDITIES.values()]
    rich = [kit.parse(NETWORK), kit.parse(NETWORK), kit.parse(STATEFUL)]
    lowered = [acdc.rewrite(rich[-1]).to_proto(), acdc.rewrite(Program(3).proto()).to_proto()]
    return [model.SerializeToString() for model in odd + 6 * rich + 3 * lowered]


@cache
def texts():
    printable = (
        m for m in models() if b"\xe9e" not in m and b"\xb5\xe9" not in m and b"\xff\0" not in m
    )
    return [onnx.printer.to_text(onnx.ModelProto.FromString(model)) for model in printable]


def command(line, **files):
    for path in Path().iterdir():
        path.unlink()
    for name, content in (files | {"out.onnx": b"earlier"}).items():
        Path(name).write_bytes(content)
    finished = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    left = {path.name for path in Path().iterdir()} - {"out.onnx", *files}
    if finished.exit_code == 0:
        assert all(name.startswith("out.") for name in left)
        if line.startswith("rewrite"):
            onnx.load("out.onnx", load_external_data=False)
        return "taken"
    assert finished.exit_code in (1, 2) and not left
    assert Path("out.onnx").read_bytes() == b"earlier"
    assert line.startswith("check") or finished.stderr.startswith("error: ")
    assert not finished.stderr.startswith("error: unexpected"), finished.stderr
    return "refused"


def bytes_of_models(chance):
    content = mutations.of_bytes(chance.choice(models()), chance)
    return command(chance.choice(COMMANDS).format("m.onnx"), **{"m.onnx": content})


def fields_of_models(chance):
    content = mutations.of_fields(chance.choice(models()), chance)
    return command(chance.choice(COMMANDS).format("m.onnx"), **{"m.onnx": content})


def models_with_data_files(chance):
    model = oddities.model("y = MatMul(x, big)")
    tensor = model.graph.initializer.add(name="big", data_type=1, dims=[3, 100], data_location=1)
    for key, value in {"location": "m.data", "offset": "16", "length": "1200"}.items():
        tensor.external_data.add(key=key, value=value)
    content = chance.choice([mutations.of_bytes, mutations.of_fields])(
        model.SerializeToString(), chance
    )
    files = {"m.onnx": content, "m.data": bytes(chance.choice([1216, 1216, 1216, 100]))}
    return command(chance.choice(COMMANDS).format("m.onnx"), **files)


def damaged(text, chance):
    on_bytes = chance.random() < 0.25
    return (
        mutations.of_bytes(text.encode(), chance) if on_bytes else mutations.of_text(text, chance)
    )


def text_models(chance):
    content = damaged(chance.choice(texts()), chance)
    return command(chance.choice(COMMANDS).format("m.onnxtxt"), **{"m.onnxtxt": content})


def configs(chance):
    files = {
        "m.onnx": kit.parse(STATEFUL).SerializeToString(),
        "acdc.toml": damaged(CONFIG, chance),
    }
    return command(chance.choice(COMMANDS).format("m.onnx"), **files)


@cache
def counter():
    text = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, int64 n = {0}, int64 one = {1}> {
        y = acdc.AssignAdd(v, x)  = acdc.AssignAdd(n, one) }"""
    return acdc.Session(acdc.rewrite(kit.parse(text)))


def saved_states(chance):
    session, path = counter(), Path("state.safetensors")
    session.reset()
    session.save_state(path)
    content = path.read_bytes()
    if chance.random() < 0.5:
        path.write_bytes(mutations.of_bytes(content, chance))
    else:  # the header, with its length put right
        end = 8 + int.from_bytes(content[:8], "little")
        header = content[8:end].decode().replace("F32", chance.choice(["F32", "I32", "U32"]))
        other = chance.choice(["I64", "F64", "C64"])
        header = mutations.of_text(header.replace("I64", other), chance)
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    try:
        session.restore_state(path)
    except acdc.Error:
        np.testing.assert_equal(session.get_state(), {"v": [1, 2], "n": 0})
        return "refused"
    session.run({"x": [1, 1]})
    return "taken"


SHARES = {
    bytes_of_models: 0.2,
    fields_of_models: 0.35,
    models_with_data_files: 0.05,
    text_models: 0.2,
    configs: 0.1,
    saved_states: 0.1,
}


@pytest.mark.parametrize("kind", SHARES, ids=lambda kind: kind.__name__)
def test_damaged_input_is_taken_or_refused(kind):
    outcomes, faults = [], {}
    for number in range(round(TOTAL * SHARES[kind])):
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            outcomes.append(kind(random.Random(f"{kind.__name__} {number}")))
        except (Exception, HangError) as error:
            place = " < ".join(
                f"{Path(f.filename).name}:{f.lineno}"
                for f in traceback.extract_tb(error.__traceback__)[:-7:-1]
            )
            faults.setdefault(place, f"case {number}: {error!r:.200}")
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(kind.__name__, {outcome: outcomes.count(outcome) for outcome in set(outcomes)})
    assert not faults, "\n".join(f"{what} at {place}" for place, what in faults.items())
    assert "refused" in outcomes
