"""The usual quantizers. Each takes a task's folder, the path to write, and one of its settings.

Those for int8 get a simplified graph, per-channel weights and a quarter of the calibration rows,
since their histograms cost time and memory. Without VNNI, onnxruntime's 8-bit products can
saturate, so each is also tried with weights of 7 bits.
"""

import os
from functools import partial
from types import SimpleNamespace

import onnx
import onnxslim
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.transformers.float16 import convert_float_to_float16
from quantization_tasks import rows_of

TRANSFORMERS = ("dinov2", "minilm", "distilbert", "flan-t5-encoder", "whisper-encoder")


def static(home, path, bits, method="MinMax", ops=None):
    quantization.quantize_static(
        _simplified(home),
        path,
        SimpleNamespace(get_next=partial(next, iter(_rows(home)), None)),
        op_types_to_quantize=ops,
        per_channel=True,
        reduce_range=bits == "7 bits",
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        calibration_cache_path=path.with_name(f"{method}.json"),
    )


def dynamic(home, path, bits):
    """Not of convolutions, which it makes slower."""
    settings = {"per_channel": True, "reduce_range": bits == "7 bits"}
    quantization.quantize_dynamic(_simplified(home), path, ["MatMul", "Gemm"], **settings)


def with_nncf(home, path, bits):
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    import nncf

    rows, fix = _rows(home), nncf.OverflowFix["ENABLE" if bits == "7 bits" else "FIRST_LAYER"]
    model = nncf.quantize(
        onnx.load(_simplified(home)),
        nncf.Dataset(rows),
        subset_size=len(rows),
        model_type=nncf.ModelType.TRANSFORMER if home.name in TRANSFORMERS else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    onnx.save(model, path)


def halved(home, path, _):
    onnx.save(convert_float_to_float16(onnx.load(_simplified(home)), keep_io_types=True), path)


def four_bits(home, path, _, algorithm=None):
    """Of the graph as it is, in which the head shares the embedding. That stays in float32."""
    settings = {"block_size": 32, "accuracy_level": 4}
    settings["algo_config"] = algorithm and algorithm(block_size=32)
    quantizer = nbits.MatMulNBitsQuantizer(onnx.load(home / "model.onnx"), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _rows(home):
    rows = rows_of(home / "calibration.npz")
    return rows[: len(rows) // 4]


def _simplified(home):
    if not (path := home / "peers/simplified.onnx").exists():
        model = onnx.load(home / "model.onnx")
        if next(opset.version for opset in model.opset_import if not opset.domain) < 13:
            model = onnx.version_converter.convert_version(model, 13)  # for per-channel scales
        onnx.save(onnxslim.slim(model, skip_fusion_patterns=["FusionGemm"]), path)
    return path


_BITS, _PRODUCTS = ("8 bits", "7 bits"), ["Conv", "Gemm", "MatMul"]
PEERS = {
    "int8": {
        "static": (static, _BITS),
        "percentile": (partial(static, method="Percentile", ops=_PRODUCTS), _BITS),
        "dynamic": (dynamic, _BITS),
        "nncf": (with_nncf, _BITS),
    },
    "float16": {"converter": (halved, [""])},
    "int4": {
        "nearest": (four_bits, [""]),
        "hqq": (partial(four_bits, algorithm=nbits.HQQWeightOnlyQuantConfig), [""]),
    },
}
"""By type and name: the quantizer, and its settings."""
