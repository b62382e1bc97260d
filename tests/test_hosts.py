"""The files that acdc writes, looped on onnxruntime-web: in Node.js, and in a browser."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import hosts
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import acdc
from acdc.cli.main import main

ROOT = Path(__file__).parents[1]
NODE, BROWSER = ROOT / "samples" / "node", ROOT / "samples" / "browser"
MANUAL = (ROOT / "docs" / "hosts.md").read_text(encoding="utf-8")
SNIPPET = re.search(r"```js\n(.*?)```", MANUAL, re.S)[1]
STEPS = 8


def xor_with_data_file():
    """Wide enough for one. `w1` is to stay frozen, so that the step has a data file too."""
    model = onnx.parser.parse_model((ROOT / "samples" / "xor.onnxtxt").read_text())
    random = np.random.default_rng(0)
    for stored in model.graph.initializer:
        weight = random.normal(0, 0.3, [512 if size == 4 else size for size in stored.dims])
        stored.CopyFrom(onnx.numpy_helper.from_array(np.float32(weight), stored.name))
    onnx.save(model, "wide.onnx", save_as_external_data=True)
    return ["wide.onnx", "--wrt", "w2"]


@pytest.mark.parametrize("has_data_file", [False, True])
def test_the_manuals_javascript_trains_as_python_does(has_data_file, tmp_path, monkeypatch):
    hosts.require(shutil.which("node"), "Node.js is not installed")
    hosts.require_packages(NODE)
    monkeypatch.chdir(tmp_path)
    _, model, *flags = re.search(r"acdc (rewrite .*)", MANUAL)[1].split()
    source = xor_with_data_file() if has_data_file else [str(ROOT / model)]
    assert CliRunner().invoke(main, ["rewrite", *source, *flags]).exit_code == 0
    assert len(list(tmp_path.glob("step.*.data"))) == 2 * has_data_file
    Path("node_modules").symlink_to(NODE / "node_modules")
    Path("train.mjs").write_text(SNIPPET)
    printed = subprocess.run(["node", "train.mjs"], capture_output=True, text=True, timeout=300)
    assert printed.returncode == 0, printed.stderr[-2000:]
    losses = np.array(printed.stdout.split(), float)

    session = acdc.Session("step.onnx")
    batch = {"x": [[0, 0], [0, 1], [1, 0], [1, 1]], "target": [0, 1, 1, 0]}
    wanted = [session.run(batch)["loss"] for _ in range(50)]
    np.testing.assert_allclose(losses, wanted, rtol=1e-3, atol=1e-5)
    assert losses[-1] < losses[0] / 4


def test_the_manual_quotes_the_script():
    script = (NODE / "train.js").read_text()
    assert SNIPPET in script
    assert re.search(r"acdc rewrite .*", MANUAL)[0] in script


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The address of a copy of the sample with fewer batches, and Python's losses on those."""
    hosts.require_packages(BROWSER)
    folder = tmp_path_factory.mktemp("site")
    for file in BROWSER.iterdir():
        if file.name != "model":
            (folder / file.name).symlink_to(file)
    subprocess.run([sys.executable, BROWSER / "prepare.py", folder / "model"], check=True)
    batches = json.loads((file := folder / "model" / "batches.json").read_text())[:STEPS]
    file.write_text(json.dumps(batches))
    session = acdc.Session(folder / "model" / "step.onnx")
    losses = [
        session.run({name: np.reshape(x["data"], x["dims"]) for name, x in batch.items()})["loss"]
        for batch in batches
    ]
    # One model of the two gets a data file, so that both cases run.
    init = folder / "model" / "step.init.onnx"
    onnx.save(onnx.load(init), init, save_as_external_data=True, location=f"{init.name}.data")
    assert Path(f"{init}.data").stat().st_size
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", losses
        server.shutdown()


@pytest.mark.parametrize(
    ("flags", "backend", "location"),
    [
        ("--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader", "On WebGPU.", "gpu-buffer"),
        ("--disable-gpu", "On wasm, since WebGPU failed", "cpu"),
    ],
    ids=["webgpu", "wasm"],
)
def test_the_page_trains_as_python_does(site, flags, backend, location):
    address, wanted = site
    with hosts.chromium(*flags.split()) as browser:
        tab = browser.new_page()
        tab.goto(address)
        tab.locator("#status", has_text=re.compile("^(Done|Failed)")).wait_for(timeout=300_000)
        assert tab.inner_text("#status").startswith("Done")
        assert tab.inner_text("#backend").startswith(backend)
        losses, locations, count = tab.evaluate(
            """import("./page.js").then(async ({ losses, trainer: { state } }) => [losses,
                Object.values(state).map((x) => x.location),
                (await state.step_count.getData())[0]])"""
        )
        heights = [float(p.split(",")[1]) for p in tab.get_attribute("#curve", "points").split()]
    np.testing.assert_allclose(losses, wanted, rtol=1e-3)
    assert (set(locations), count) == ({location}, STEPS)
    assert np.corrcoef(heights, wanted)[0, 1] == pytest.approx(-1)
