"""Large arrays that other threads fill are whole when they are used."""

import time
from concurrent.futures import ThreadPoolExecutor

import kit
import numpy as np
import onnx
from equivalence import with_weights

import acdc
from acdc.ir.files import load, paging, splice


def test_copies_are_equal_contiguous_and_their_own(monkeypatch):
    monkeypatch.setattr(paging, "_WORTH_THREADS", 0)
    large = np.random.default_rng(0).normal(size=(300, 200))
    arrays = [
        large,
        large.T,
        np.broadcast_to(np.int64(3), (200, 200)),
        np.array(2),
        np.array(["a"]),
    ]
    for array, copy in zip(arrays, paging.copies(arrays), strict=True):
        np.testing.assert_array_equal(copy, array, strict=True)
        assert copy.flags.c_contiguous and not np.shares_memory(copy, array)


def saved(path):
    model = kit.parse("g (float[n, 200] x) => (float[n, 200] y) { y = MatMul(x, w) }")
    onnx.save(model := with_weights(model, w=(200, 200)), path)
    return onnx.numpy_helper.to_array(model.graph.initializer[0])


def test_a_weight_waits_for_its_reader(tmp_path):
    weights = saved(path := tmp_path / "model.onnx")
    with ThreadPoolExecutor(1) as reader:
        reader.submit(time.sleep, 0.2)
        tensor = load.load(path, reader=reader).graph.initializers["w"].const_value
        np.testing.assert_array_equal(tensor.numpy(), weights)


def test_a_result_needs_its_source_no_more(tmp_path, monkeypatch):
    weights, fill = saved(path := tmp_path / "model.onnx"), splice._fill
    monkeypatch.setattr(splice, "_fill", lambda *given: time.sleep(0.3) or fill(*given))
    result = acdc.rewrite(path)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(result.model.graph.initializers["w"].const_value.numpy(), weights)
