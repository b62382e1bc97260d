"""Loading and saving."""

import os
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import kit
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import acdc

WEIGHT = np.arange(1024, dtype=np.float32)
COUNTER = "g (float[2] x) => (float[2] y) <float[2] v = {1, 2}> { y = acdc.AssignAdd(v, x) }"


def scaling():
    model = kit.parse("g (float[1024] x) => (float[1024] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def with_data_file(path):
    onnx.save(scaling(), path, save_as_external_data=True, location="model.onnx.data")
    return path


def scales_by_weight(path):
    return np.array_equal(acdc.Session(path).run({"x": np.ones(1024)})["y"], WEIGHT)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def test_the_callers_proto_is_untouched():
    model = scaling()
    before = model.SerializeToString()
    acdc.rewrite(model, grad="y")
    assert model.SerializeToString() == before


def test_old_files_that_list_constants_as_inputs_keep_them_constant():
    text = """g (float[2] x, float[2] w = {3, 4}, int64[1] flat = {-1}) => (float[2] y) {
        p = Mul(x, w)  y = Reshape(p, flat) }"""
    result = acdc.rewrite(kit.parse(text, opset=8, ir_version=3), grad="y", verify=True)
    assert kit.names(result.model.graph.inputs) == ["x", "w", "y_grad"]


def test_external_data_follows_the_model_to_another_folder(tmp_path):
    (tmp_path / "out").mkdir()
    result = acdc.rewrite(with_data_file(tmp_path / "model.onnx"), grad="y", seed="ones")
    assert result.to_proto().graph.initializer[0].raw_data == WEIGHT.tobytes()
    files = result.save(tmp_path / "out" / "step.onnx")
    (tmp_path / "model.onnx.data").unlink()
    assert [file.name for file in files] == ["step.onnx.data", "step.onnx"]
    assert scales_by_weight(files[-1])


def test_a_model_with_external_data_is_rewritten_in_place_and_saved_again(tmp_path):
    result = acdc.rewrite(with_data_file(tmp_path / "model.onnx"))
    for name in ("model.onnx", "copy.onnx"):
        assert scales_by_weight(result.save(tmp_path / name)[-1])


def test_the_sources_data_file_is_never_overwritten(tmp_path):
    source = with_data_file(tmp_path / "model.onnx").rename(tmp_path / "original.onnx")
    files = acdc.rewrite(source).save(tmp_path / "model.onnx")
    assert files[0].name == "model.onnx.data2"


def test_a_cache_of_symbolic_links_loads_and_is_spared(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    with_data_file(tmp_path / "blobs" / "model.onnx")
    for name in ("model.onnx", "model.onnx.data"):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"{len(name)}")
        (tmp_path / "snapshot" / name).symlink_to(blob)
    path, blobs = tmp_path / "snapshot" / "model.onnx", contents(tmp_path / "blobs")
    assert scales_by_weight(path)
    assert scales_by_weight(acdc.rewrite(path).save(tmp_path / "模型 é.onnx")[-1])
    acdc.rewrite(path).save(path)
    assert scales_by_weight(path) and contents(tmp_path / "blobs") == blobs


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../model.onnx.data", "outside the model's folder"),
        ("gone", "is missing"),
        ("short", "ends before"),
    ],
)
def test_data_that_is_not_there_is_refused(tmp_path, location, message):
    model = onnx.load(with_data_file(tmp_path / "model.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "short").write_bytes(b"1234")
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(tmp_path / "inner" / "model.onnx")


def test_a_data_path_that_is_absolute_or_a_link_out_of_the_folder_is_refused(tmp_path):
    model = onnx.load(with_data_file(tmp_path / "model.onnx"), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link").symlink_to(tmp_path / "model.onnx.data")
    (inner / "own").write_bytes(WEIGHT.tobytes())
    for location in ("link", str(inner / "own"), "../inner/own"):
        model.graph.initializer[0].external_data[0].value = location
        (inner / "model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(acdc.Error, match="outside the model's folder"):
            acdc.rewrite(inner / "model.onnx")


def test_a_copy_that_shares_the_data_file_survives_a_rewrite_in_place(tmp_path):
    model = scaling()
    model.graph.initializer.insert(0, numpy_helper.from_array(-WEIGHT[:300], "idle"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    backup = shutil.copy(path, tmp_path / "backup.onnx")
    assert acdc.rewrite(path, deny="Softsign").save(path) == [path]
    assert scales_by_weight(path) and scales_by_weight(backup)


def test_no_part_of_the_source_is_overwritten_by_another_name(tmp_path):
    result = acdc.rewrite(with_data_file(tmp_path / "model.onnx"))
    with pytest.raises(acdc.Error, match="part of the source"):
        result.save(tmp_path / "model.onnx.data")
    onnx.save(kit.parse(COUNTER), tmp_path / "step.init.onnx")
    with pytest.raises(acdc.Error, match="part of the source"):
        acdc.rewrite(tmp_path / "step.init.onnx").save(tmp_path / "step.onnx")


def test_constants_and_weights_of_branches_stay_in_a_data_file(tmp_path):
    numbers = ", ".join(map(str, WEIGHT))
    model = kit.parse(f"""g (float[1024] x, bool c) => (float[1024] y) {{
        k = Constant<value = float[1024] {{{numbers}}}>()
        y = If(c) <then_branch = a () => (float[1024] p) <float[1024] w = {{{numbers}}}> {{
            p = Sum(x, w, k) }}, else_branch = b () => (float[1024] q) {{
            q = Constant<value = float[1024] {{{numbers}}}>() }}> }}""")
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(WEIGHT, tensor.name))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    *_, saved = acdc.rewrite(tmp_path / "m.onnx").save(tmp_path / "out.onnx")
    assert saved.stat().st_size < WEIGHT.nbytes
    for condition, times in ((True, 3), (False, 1)):
        (y,) = ort.InferenceSession(saved).run(None, {"x": WEIGHT, "c": np.array(condition)})
        assert np.array_equal(y, times * WEIGHT)


def test_a_second_rewrite_changes_no_byte_of_the_data_file(tmp_path):
    source = with_data_file(tmp_path / "model.onnx")
    for name in ("once", "twice"):
        (tmp_path / name).mkdir()
        *_, source = acdc.rewrite(source).save(tmp_path / name / "model.onnx")
    assert contents(tmp_path / "once") == contents(tmp_path / "twice")


def test_running_and_verifying_copy_no_data_file(tmp_path, monkeypatch):
    (tmp_path / "part").mkdir()
    model = kit.parse("g (float[1024] x) => (float[1024] y) { p = Mul(x, w)  y = Add(p, b) }")
    for name, location in (("w", "w.bin"), ("b", "part/b.bin")):
        (tmp_path / location).write_bytes(WEIGHT.tobytes())
        tensor = model.graph.initializer.add(name=name, dims=[1024], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value=location)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "there is no temporary folder"))
    result = acdc.rewrite(path, grad="y", wrt="w", seed="ones", verify=True)
    for runnable in (path, result):
        assert np.array_equal(acdc.Session(runnable).run({"x": np.ones(1024)})["y"], 2 * WEIGHT)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_tensors_share_one_map_of_their_data_file_while_they_need_it(tmp_path):
    model = kit.parse("g (float[1024] x) => (float[1024] y) { y = Sum(x, a, b, c) }")
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHT + ord(n), n) for n in "abc")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")

    def maps():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    stored = acdc.rewrite(tmp_path / "m.onnx").model.graph.initializers
    arrays = [stored[name].const_value.numpy() for name in "abc"]
    assert np.array_equal(arrays, [WEIGHT + ord(name) for name in "abc"]) and maps() == 1
    del arrays
    assert maps() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse the name")
def test_data_in_a_folder_whose_name_is_not_utf8_runs(tmp_path):
    (tmp_path / "plain").mkdir()
    with_data_file(tmp_path / "plain" / "model.onnx")
    folder = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert scales_by_weight(folder / "model.onnx")


@pytest.fixture
def earlier(tmp_path):
    """A result with a companion, and a folder that holds an earlier one."""
    for name in ("out.onnx", "out.init.onnx"):
        (tmp_path / name).write_text("earlier")
    return acdc.rewrite(kit.parse(COUNTER)), contents(tmp_path)


def test_a_disk_that_takes_no_more_leaves_what_was_there(tmp_path, earlier):
    result, before = earlier
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(result.init_proto().SerializeToString()), limits[1])
    )
    try:
        with pytest.raises(acdc.Error, match=r"out\.onnx: cannot write it: File too large"):
            result.save(tmp_path / "out.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_read_only_folder_is_refused():
    result, user = acdc.rewrite(scaling()), os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(acdc.Error, match="cannot write it: Permission denied"):
                result.save(Path(folder, "out.onnx"))
        finally:
            os.seteuid(user)
        assert contents(folder) == {}


def test_companions_are_put_back_when_the_model_cannot_be_replaced(tmp_path, earlier, monkeypatch):
    def replace(file, target, original=Path.replace):
        if target == tmp_path / "out.onnx":
            raise PermissionError(13, "It is open in another program")
        return original(file, target)

    result, before = earlier
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(acdc.Error, match="open in another program"):
        result.save(tmp_path / "out.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name
)
@pytest.mark.parametrize("step", ["open", "replace"])
def test_an_interrupt_leaves_the_old_files_or_all_the_new(
    tmp_path, earlier, monkeypatch, step, number
):
    original = getattr(Path, step)

    def interrupted(*arguments, **keywords):
        done = original(*arguments, **keywords)
        signal.raise_signal(number)
        return done

    result, before = earlier
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(Path, step, interrupted)
        result.save(tmp_path / "out.onnx")
    new = {"out.onnx": result.to_proto(), "out.init.onnx": result.init_proto()}
    after = {name: proto.SerializeToString() for name, proto in new.items()}
    assert contents(tmp_path) == (before if step == "open" else after)


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path, earlier):
    (tmp_path / "out.onnx").chmod(0o600)
    assert earlier[0].save(tmp_path / "out.onnx")[-1].stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ir.DataType.INT4.numpy()])
def test_weights_that_go_around_protobuf_come_out_as_protobuf_writes_them(dtype, tmp_path):
    model = kit.parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    for name, rows in (("large", 600), ("small", 1), ("noted", 500)):
        array = np.random.default_rng(rows).integers(-8, 8, (rows, 301)).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    noted = model.graph.initializer[-1]
    noted.doc_string, noted.data_location = "a note", onnx.TensorProto.DEFAULT
    noted.metadata_props.add(key="origin", value="here")
    onnx.save(model, tmp_path / "in.onnx")
    result = acdc.rewrite(tmp_path / "in.onnx")
    np.testing.assert_array_equal(result.model.graph.initializers["noted"].const_value, array)
    result.save(tmp_path / "out.onnx")
    plain = acdc.rewrite(model).to_proto().SerializeToString()
    assert (tmp_path / "out.onnx").read_bytes() == result.to_proto().SerializeToString() == plain
