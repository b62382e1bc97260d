"""`acdc train`, against PyTorch and against runs of the models that it writes."""

import json
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from xml.etree import ElementTree

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner

import acdc
from acdc.cli.main import main
from acdc.runtime.engine import Engine

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 4)).astype(np.float32)
LABELS = (X @ RANDOM.normal(size=(4, 3))).argmax(1)
DATA = {"x": X, "target": LABELS}
CLASSIFY = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "threads": 1}
COMMAND = "train model.onnx --data data.npz -o out.onnx --loss cross-entropy --optimizer adam"


def with_weights(text, opset=18, **shapes):
    model, random = kit.parse(text, opset), np.random.default_rng(1)
    for name, shape in shapes.items():
        array = random.normal(size=shape).astype(np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def mlp(batch="N", middle="r = Relu(h)", opset=18):
    return with_weights(
        f"""g (float[{batch}, 4] x) => (float[{batch}, 3] y) <float p = {{0.3}}, bool on = {{1}}> {{
            h = Gemm(x, w, b)  {middle}  y = MatMul(r, v) }}""",
        opset,
        w=(4, 8),
        b=(8,),
        v=(8, 3),
    )


def weights(model="out.onnx"):
    proto = onnx.load(model) if isinstance(model, str) else model
    return {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}


def assert_same_weights(a, b):
    np.testing.assert_equal(weights(a), weights(b))


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()


def files():
    return sorted(path.name for path in Path().iterdir())


def command(words, exit_code=0):
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    np.savez("data.npz", **DATA)


def test_the_command_trains_and_keeps_the_interface_opset_and_metadata():
    model = mlp(opset=11)
    onnx.helper.set_model_props(model, {"author": "me"})
    onnx.save(model, "model.onnx")
    printed = command(f"{COMMAND} --lr 0.05 --epochs 12 --batch-size 16 --plot loss.svg")
    assert "Trained 64 parameters for 48 steps." in printed.stdout
    assert "Epoch 12: loss" in printed.stderr
    trained = onnx.load("out.onnx")
    assert (kit.run(trained, x=X)["y"].argmax(1) == LABELS).mean() > 0.9
    assert files() == ["data.npz", "loss.svg", "model.onnx", "out.onnx"]
    assert len(ElementTree.parse("loss.svg").find("{*}polyline").get("points").split()) == 48
    assert [node.op_type for node in trained.graph.node] == ["Gemm", "Relu", "MatMul"]
    for part in ("input", "output"):
        assert getattr(trained.graph, part) == getattr(model.graph, part)
    for part in ("opset_import", "metadata_props", "ir_version"):
        assert getattr(trained, part) == getattr(model, part)


def test_json_holds_each_step_and_each_epoch():
    facts = json.loads(command(f"{COMMAND} --epochs 2 --validation 0.2 --format json").stdout)
    assert len(facts["losses"]) == 4
    assert [epoch["step"] for epoch in facts["epochs"]] == [0, 2, 4]
    assert facts["files"] == ["out.onnx"]


def test_batch_norm_a_schedule_and_validation_follow_pytorch():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8, bias=False), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3)
    module = torch.nn.Sequential(*layers)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(module, (torch.tensor(X),), "model.onnx"),
            input_names=["x"],
            dynamic_axes={"x": {0: "N"}},
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            dynamo=False,
        )
    layers[1].reset_running_stats()
    start = weights("model.onnx")
    module.load_state_dict({name: torch.tensor(x) for name, x in start.items()}, strict=False)
    held_out = {"x": X[:7] + 1, "target": LABELS[:7]}
    settings = {"epochs": 8, "batch_size": 50, "schedule": "cosine", "warmup": 2}
    history = acdc.train(
        "model.onnx", DATA, "out.onnx", validation=held_out, **CLASSIFY, **settings
    )
    optimizer = torch.optim.Adam(module.parameters())
    for step, factor in enumerate([0.5, 1, *((1 + np.cos(np.pi * np.arange(6) / 6)) / 2)]):
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(torch.tensor(X)), torch.tensor(LABELS))
        loss.backward()
        optimizer.step()
        assert history.losses[step] == pytest.approx(loss.item(), rel=1e-4)
    expected = module.eval()(torch.tensor(held_out["x"])).detach().numpy()
    (logits,) = kit.run(onnx.load("out.onnx"), x=held_out["x"]).values()
    np.testing.assert_allclose(logits, expected, atol=0.03)  # PyTorch's variance is unbiased
    np.testing.assert_allclose(weights()["1.running_mean"], layers[1].running_mean, atol=1e-5)
    assert history.epochs[-1].validation_loss == pytest.approx(cross_entropy(logits, LABELS[:7]))
    assert history.epochs[-1].validation_accuracy == (logits.argmax(1) == LABELS[:7]).mean()


def test_an_epoch_sees_each_row_once_in_an_order_that_the_seed_decides():
    def losses(seed):
        settings = CLASSIFY | {"lr": 0, "epochs": 2, "batch_size": 16, "seed": seed}
        return acdc.train(mlp(), DATA, "out.onnx", **settings)

    first = losses(1)
    assert first.losses == losses(1).losses != losses(2).losses
    assert first.losses[:4] != first.losses[4:]
    whole = cross_entropy(kit.run(mlp(), x=X)["y"], LABELS)
    assert [epoch.loss for epoch in first.epochs] == pytest.approx([whole, whole])


def test_held_out_rows_are_not_trained_on():
    settings = CLASSIFY | {"lr": 0, "validation": 0.2}
    _, epoch = acdc.train(mlp(), DATA, "out.onnx", **settings).epochs
    whole = cross_entropy(kit.run(mlp(), x=X)["y"], LABELS)
    assert 0.8 * epoch.loss + 0.2 * epoch.validation_loss == pytest.approx(whole)


def test_a_fixed_batch_size_is_used_and_validation_still_covers_every_row():
    history = acdc.train(mlp(batch=8), DATA, "out.onnx", validation=DATA, **CLASSIFY)
    assert len(history.losses) == 6
    assert "skips 2 rows" in history.warnings[0]
    whole = cross_entropy(kit.run(mlp(), x=X)["y"], LABELS)
    assert history.epochs[0].validation_loss == pytest.approx(whole)


@pytest.mark.parametrize("fixed", [1, 8])
def test_another_batch_size_trains_as_a_dynamic_model_does_and_keeps_the_interface(fixed):
    wanted = acdc.train(mlp(), DATA, "open.onnx", batch_size=16, validation=0.2, **CLASSIFY)
    found = acdc.train(mlp(fixed), DATA, "out.onnx", batch_size=16, validation=0.2, **CLASSIFY)
    assert found.losses == pytest.approx(wanted.losses, rel=1e-5)
    assert onnx.load("out.onnx").graph.input == mlp(fixed).graph.input
    np.testing.assert_allclose(weights()["w"], weights("open.onnx")["w"], atol=1e-5)


def test_ordinary_ways_to_store_the_data_give_the_same_weights():
    acdc.train(mlp(), "data.npz", "plain.onnx", **CLASSIFY)
    x = np.asfortranarray(X, np.float64)
    np.savez_compressed("small.npz", x=x, target=LABELS.astype(np.int32)[:, None])
    Path("folder").mkdir()
    np.save("folder/x.npy", x.astype(">f8", order="F"))
    np.save("folder/target.npy", LABELS.astype(np.float32))
    for data in ("small.npz", "folder", {"x": X.tolist(), "target": torch.tensor(LABELS)}):
        acdc.train(mlp(), data, "out.onnx", **CLASSIFY)
        assert_same_weights("out.onnx", "plain.onnx")


@pytest.mark.parametrize(("loss", "target"), [("mse", X[:, 0] * 2), ("bce", X[:, 0] > 0)])
def test_a_flat_target_meets_a_column_of_outputs(loss, target):
    model = with_weights("g (float[N, 4] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=(4, 1))
    settings = CLASSIFY | {"loss": loss, "lr": 0.3, "epochs": 25}
    assert acdc.train(model, {"x": X, "target": target}, "out.onnx", **settings).losses[-1] < 0.2


def test_a_model_with_its_own_loss_and_its_own_variable():
    source = Path(__file__).parents[3] / "samples" / "regression.onnxtxt"
    data = {"x": X[:, :3], "target": X[:, :3] @ [1, 2, 3]}
    settings = {"optimizer": "sgd", "lr": 0.2, "epochs": 20, "validation": 0.2, "batch_size": 20}
    history = acdc.train(source, data, "out.onnx", **settings)
    assert history.epochs[-1].validation_loss < 1e-3
    np.testing.assert_allclose(weights()["weight"].ravel(), [1, 2, 3], atol=0.05)


def test_weights_that_passes_move_or_rename_return_to_their_places():
    model = with_weights(
        """g (float[N, 4] x, bool c) => (float[N, 3] y) {
            h = MatMul(x, target)
            y = If(c) <
                then_branch = a () => (float[N, 3] t) <float[3] k = {1, 2, 3}> { t = Mul(h, k) },
                else_branch = b () => (float[N, 3] e) <float[3] k = {4, 5, 6}> { e = Add(h, k) }>
        }""",
        target=(4, 3),
    )
    for c in (True, False):
        history = acdc.train(model, DATA | {"c": c}, "a.onnx", **CLASSIFY, batch_size=50, epochs=2)
        acdc.train(model, DATA | {"c": c}, "b.onnx", **CLASSIFY, batch_size=50)
        logits = kit.run(onnx.load("b.onnx"), x=X, c=np.array(c))["y"]
        assert history.losses[1] == pytest.approx(cross_entropy(logits, LABELS))


def spoilt(array, row, value):
    copy = array.astype(np.result_type(array, np.asarray(value)))
    copy[row] = value
    return copy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": None, "y": LABELS}, "no array 'target'. It has 'x', 'y'"),
        ({"ids": LABELS}, "'ids' is no input"),
        ({"target": LABELS[:49]}, "'x' has 50, 'target' has 49"),
        ({"x": X[:0], "target": LABELS[:0]}, "no rows"),
        ({"x": X[:, :3]}, r"'x' is float\[N, ?4\].*\[50, 3\]"),
        ({"x": X.astype(str)}, "must hold float32 numbers"),
        ({"x": spoilt(X, 41, np.nan)}, "holds nan in row 41"),
        ({"x": spoilt(X, 41, 1e60)}, "finite in float32"),
        ({"x": X.astype(object)}, "Python objects"),
        ({"target": spoilt(LABELS, 49, 3)}, "holds 3 in row 49, but 'y' has 3 classes"),
        ({"target": spoilt(LABELS, 7, -1)}, "holds -1 in row 7"),
        ({"target": spoilt(LABELS, 7, 0.5)}, "holds 0.5 in row 7"),
        ({"target": np.eye(3)[LABELS] * 2}, "add up to 1"),
        ({"target": LABELS.astype(str)}, "class indices"),
        ({"target": LABELS * 0 - 100}, "every label is -100"),
    ],
)
def test_data_that_does_not_fit_is_refused(changes, message):
    np.savez("bad.npz", **{name: x for name, x in (DATA | changes).items() if x is not None})
    with pytest.raises(acdc.Error, match=f"bad.npz: .*{message}"):
        acdc.train(mlp(), "bad.npz", "out.onnx", **CLASSIFY)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere.npz", "nowhere.npz: cannot read it"),
        ("--data model.onnx", "no whole .npz"),
        ("--validation 1.5", "must be a fraction"),
        ("--epochs 0", "--epochs must be"),
        ("--accumulate 5", "too few for one update"),
        ("--loss bce", "must have the shape [50, 3]"),
        ("--adapters a.safetensors", "needs --lora"),
        ("-o model.onnx", "Choose another name"),
        ("--plot out.onnx", "Choose another name"),
        ("--plot missing/loss.svg", "does not exist"),
        ("--checkpoint data.npz", "Choose another name"),
    ],
)
def test_a_wrong_call_writes_nothing(flags, message):
    assert message in command(f"{COMMAND} {flags}", 2).stderr
    assert files() == ["data.npz", "model.onnx"]


def test_data_cannot_overwrite_a_trained_weight():
    model = mlp()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", 1, [8]))
    with pytest.raises(acdc.Error, match="holds 'b', which the step updates"):
        acdc.train(model, {"x": X[:8], "target": LABELS[:8], "b": X[:8, 0]}, "out.onnx", **CLASSIFY)


def decoder():
    return with_weights(
        """g (int64[N, T] ids, float[N, P, 4] "past.0") => (float[N, T, 9] y, float[N, Q, 4] now)
        <int64[1] one = {1}> {
            e = Gather(table, ids)  now = Concat<axis = 1>("past.0", e)
            all = ReduceSum(now, one)  h = Add(e, all)  y = MatMul(h, head) }""",
        table=(9, 4),
        head=(4, 9),
    )


def test_a_decoders_cache_is_fed_empty_and_shifted_labels_are_counted():
    ids = np.random.default_rng(2).integers(0, 9, (10, 5))
    data = {"ids": ids, "target": np.where(ids > 5, -100, ids)}
    settings = {"shift": True, "validation": data, "batch_size": 4}
    history = acdc.train(decoder(), data, "out.onnx", **CLASSIFY, **settings)
    logits = kit.run(onnx.load("out.onnx"), ids=ids, **{"past.0": np.zeros((10, 0, 4), "f")})["y"]
    expected = cross_entropy(logits[:, :-1].reshape(-1, 9), data["target"][:, 1:].ravel())
    assert history.epochs[-1].validation_loss == pytest.approx(expected)
    with pytest.raises(acdc.Error, match=r"'ids' holds 9 in row 8, but .* table of 9 rows"):
        acdc.train(decoder(), data | {"ids": spoilt(ids, 8, 9)}, "out.onnx", **CLASSIFY)


DROPOUT = "d = Dropout<seed = 1>(h, p, on)  r = Dropout(d, p, on)"


def test_dropout_is_on_in_training_and_off_in_validation_and_in_the_result():
    settings = CLASSIFY | {"lr": 0, "batch_size": 50, "epochs": 2, "validation": DATA}
    history = acdc.train(mlp(middle=DROPOUT), DATA, "out.onnx", **settings)
    plain = kit.run(mlp(middle="r = Identity(h)"), x=X)["y"]
    np.testing.assert_allclose(kit.run(onnx.load("out.onnx"), x=X)["y"], plain, atol=1e-6)
    assert history.epochs[-1].validation_loss == pytest.approx(cross_entropy(plain, LABELS))
    assert len({round(x, 3) for x in (*history.losses, cross_entropy(plain, LABELS))}) == 3


def test_an_input_that_switches_dropout_is_fed_for_the_user():
    model = mlp(middle="r = Dropout(h, p, training)")
    model.graph.input.append(onnx.helper.make_tensor_value_info("training", 9, []))
    settings = CLASSIFY | {"lr": 0, "batch_size": 50, "validation": DATA}
    _, epoch = acdc.train(model, DATA, "out.onnx", **settings).epochs
    plain = cross_entropy(kit.run(model, x=X, training=np.array(False))["y"], LABELS)
    assert epoch.loss != pytest.approx(plain) == epoch.validation_loss


def test_a_run_killed_at_random_moments_and_resumed_ends_with_the_same_weights():
    onnx.save(mlp(middle=DROPOUT), "model.onnx")
    flags = f"{COMMAND} --epochs 30 --batch-size 4 --accumulate 3 --schedule cosine --warmup 5"
    whole = json.loads(command(f"{flags} -o whole.onnx --format json").stdout)
    words = [*flags.split(), "--checkpoint-every", "1", "--resume", "--format", "json"]
    saved = Path("out.checkpoint.safetensors")

    def steps():
        return (
            len(safetensors.numpy.load(saved.read_bytes())["acdc.losses"]) if saved.exists() else 0
        )

    for goal in sorted(np.random.default_rng(3).integers(1, 200, 2)):
        process = subprocess.Popen([sys.executable, "-m", "acdc.cli", *words])
        try:
            while process.poll() is None and steps() < goal:
                time.sleep(0.005)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
    resumed = json.loads(command(" ".join(words)).stdout)
    assert goal <= resumed["resumed_at"] < len(whole["losses"])
    assert (resumed["losses"], resumed["epochs"]) == (whole["losses"], whole["epochs"])
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert files() == ["data.npz", "model.onnx", "out.onnx", "whole.onnx"]


def test_a_named_checkpoint_stays_and_serves_only_its_own_run():
    settings = CLASSIFY | {"checkpoint": "run.safetensors", "resume": True}
    assert "started anew" in acdc.train(mlp(), DATA, "out.onnx", **settings).warnings[0]
    for model, data, changes, message in [
        (mlp(middle="r = Tanh(h)"), DATA, {}, "another model"),
        (mlp(), DATA | {"x": X + 1}, {}, "different data"),
        (mlp(), DATA, {"batch_size": 8}, "--batch-size 32, not 8"),
        (mlp(), DATA, {"optimizer": "adamw"}, "--optimizer adam, not adamw"),
    ]:
        with pytest.raises(acdc.Error, match=f"another run, with {message}"):
            acdc.train(model, data, "out.onnx", **settings | changes)
    assert acdc.train(mlp(), DATA, "out.onnx", epochs=3, **settings).resumed_at == 2
    acdc.train(mlp(), DATA, "whole.onnx", epochs=3, **CLASSIFY)
    assert_same_weights("out.onnx", "whole.onnx")
    assert Path("run.safetensors").stat().st_mode == Path("out.onnx").stat().st_mode
    with pytest.raises(acdc.Error, match="at step 6 of 2"):
        acdc.train(mlp(), DATA, "out.onnx", **settings)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint():
    np.savez("data.npz", x=X, target=X[:, :3])
    Path("out.onnx").write_text("as it was")
    flags = f"{COMMAND} --loss mse --optimizer sgd --epochs 30"
    assert "With --resume, the run goes on from step" in command(f"{flags} --lr 3", 2).stderr
    assert Path("out.onnx").read_text() == "as it was"
    saved = safetensors.numpy.load_file("out.checkpoint.safetensors")
    assert all(np.isfinite(array).all() for array in saved.values())


def test_weights_that_the_last_step_spoils_are_not_written():
    model = mlp(middle="z = Sub(h, h)  l = Log(z)  r = Exp(l)")
    with pytest.raises(acdc.RunError, match="not finite after step 1"):
        acdc.train(model, DATA, "out.onnx", batch_size=50, **CLASSIFY)
    assert not Path("out.onnx").exists()


HAS_CUDA = "CUDAExecutionProvider" in ort.get_available_providers()


@pytest.mark.skipif(HAS_CUDA, reason="this onnxruntime has CUDA")
def test_a_missing_provider_says_what_to_install():
    assert "pip install 'onnxruntime-gpu" in command(f"{COMMAND} --provider cuda", 2).stderr


def test_for_cuda_the_step_loses_the_ops_that_it_lacks_and_the_result_keeps_them(monkeypatch):
    opened, open_on_cpu = [], Engine.open

    def spy(engine, model):
        opened.append({node.op_type for node in model.graph})
        return open_on_cpu(engine, model)

    monkeypatch.setattr("acdc.driver.Engine", lambda provider, *rest: Engine("cpu", *rest))
    monkeypatch.setattr(Engine, "open", spy)
    for provider in ("cpu", "cuda"):
        flags = {"provider": provider, "keep_last": True, **CLASSIFY}
        acdc.train(mlp(middle="r = Celu(h)"), DATA, "out.onnx", **flags)
        assert ("Celu" in opened[-1]) == (provider == "cpu")
    assert onnx.load("out.onnx").graph.node[1].op_type == "Celu"


@pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu and a GPU")
def test_cuda_follows_the_cpu():
    settings = CLASSIFY | {"epochs": 5, "validation": 0.2}
    on_cpu = acdc.train(mlp(), DATA, "cpu.onnx", **settings)
    on_gpu = acdc.train(mlp(), DATA, "gpu.onnx", provider="cuda", **settings)
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-3)
