"""The files that acdc writes, trained in other languages: JavaScript, Java and C#."""

import json
import os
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
COMMAND = re.search(r"acdc rewrite .*", MANUAL)[0]
_, _, MODEL, *FLAGS = COMMAND.split()
JAVA, CSHARP = ROOT / "samples" / "java" / "Train.java", ROOT / "samples" / "csharp" / "Train.cs"
STEPS = 8


def write_step(*source):
    arguments = ["rewrite", *(source or [str(ROOT / MODEL)]), *FLAGS]
    assert CliRunner().invoke(main, arguments).exit_code == 0


def output_of(*command):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[-2000:]
    return finished.stdout


def assert_trains_as_python_does(*command):
    losses = np.array(output_of(*command).split(), float)
    session = acdc.Session("step.onnx")
    batch = {"x": [[0, 0], [0, 1], [1, 0], [1, 1]], "target": [0, 1, 1, 0]}
    wanted = [session.run(batch)["loss"] for _ in range(50)]
    np.testing.assert_allclose(losses, wanted, rtol=1e-3, atol=1e-5)
    assert losses[-1] < losses[0] / 4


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
    write_step(*xor_with_data_file() if has_data_file else ())
    assert len(list(tmp_path.glob("step.*.data"))) == 2 * has_data_file
    Path("node_modules").symlink_to(NODE / "node_modules")
    Path("train.mjs").write_text(SNIPPET)
    assert_trains_as_python_does("node", "train.mjs")


@pytest.mark.runtimes
def test_the_java_sample_trains_as_python_does(tmp_path, monkeypatch):
    hosts.require(shutil.which("javac"), "no JDK is installed")
    library = hosts.require_fetched("java")
    monkeypatch.chdir(tmp_path)
    write_step(str(ROOT / MODEL), "--max-opset", "18")
    output_of("javac", "-cp", library, "-d", ".", JAVA)
    assert_trains_as_python_does("java", "-cp", f"{library}{os.pathsep}.", "Train")


@pytest.mark.runtimes
def test_the_csharp_sample_trains_as_python_does(tmp_path, monkeypatch):
    sdk, library = hosts.require_fetched("dotnet") / "lib/dotnet", hosts.require_fetched("csharp")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1")
    write_step()
    # The compiler alone takes a fraction of the time of `dotnet build`, and asks no registry.
    (compiler,), (version,) = (
        sdk.glob("sdk/*/Roslyn/bincore/csc.dll"),
        sdk.glob("shared/*NETCore*/*"),
    )
    references = [f"-r:{file}" for file in sdk.glob("packs/*NETCore.App.Ref/*/ref/*/*.dll")]
    binding = library.glob("Runtime/**/*.cs")
    output_of(sdk / "dotnet", compiler, "-unsafe", "-out:Train.dll", *references, *binding, CSHARP)
    framework = {"name": version.parent.name, "version": version.name}
    settings = {"runtimeOptions": {"framework": framework}}
    Path("Train.runtimeconfig.json").write_text(json.dumps(settings))
    Path("libonnxruntime.so").symlink_to(library / "Plugins/Linux/x64/libonnxruntime.so")
    assert_trains_as_python_does(sdk / "dotnet", "Train.dll")


def test_the_manual_and_the_samples_agree():
    assert SNIPPET in (NODE / "train.js").read_text()
    for sample in (NODE / "train.js", JAVA, CSHARP):
        assert COMMAND in sample.read_text()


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
@pytest.mark.slow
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
