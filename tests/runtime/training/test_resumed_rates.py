"""A resumed run says which of its rates changed."""

import kit
import numpy as np

import acdc


def test_a_changed_rate_for_some_weights_gives_a_warning():
    model = kit.parse("g (float[N] x) => (float[N] y) <float[1] w = {2}> { y = Mul(x, w) }")
    data = {"x": np.ones(4, np.float32), "target": np.zeros(4, np.float32)}
    fit = {"loss": "mse", "optimizer": "sgd", "lr": 0.1, "checkpoint": "run.safetensors"}

    def warnings(rate, epochs):
        run = {"lr_for": f"w={rate}", "epochs": epochs, "resume": epochs > 1}
        return " ".join(acdc.train(model, data, "out.onnx", **fit, **run).warnings)

    warnings(0.01, 1)
    assert "--lr-for" not in warnings(0.01, 2)
    assert "--lr-for ['w=0.01'], not ['w=0.02']" in warnings(0.02, 3)
