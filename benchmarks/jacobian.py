"""The time of a Jacobian by the input, as a share of that of `torch.func.jacrev`.

python benchmarks/jacobian.py
"""

import io
import warnings

import onnx
import torch
from timing import median_seconds, open_session
from torch import nn

import acdc

THREADS = 2


def networks():
    layers = nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 256)
    yield "MLP, 256 outputs", nn.Sequential(*layers), (1, 256)
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in ((3, 32), (32, 64), (64, 64))]
    head = nn.Flatten(), nn.Linear(4096, 100)
    yield "CNN, 100 outputs", nn.Sequential(*sum(stages, ()), *head), (1, 3, 64, 64)
    block = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
    yield "attention, 1,024 outputs", nn.Sequential(block), (1, 16, 64)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    warnings.simplefilter("ignore")
    for name, network, shape in networks():
        x, file = torch.randn(shape), io.BytesIO()
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(network, (x,), file, dynamo=False, **names)
        model = onnx.load_from_string(file.getvalue())
        result = acdc.rewrite(model, grad="y", wrt="x", derivative="jacobian")
        session = open_session(result.to_proto().SerializeToString(), THREADS)
        theirs = torch.func.jacrev(network.requires_grad_(False))

        def ours(session=session, x=x):
            return session.run(["x_jacobian"], {"x": x.numpy()})[0]

        torch.testing.assert_close(torch.tensor(ours()), theirs(x), rtol=1e-3, atol=1e-5)
        a, b = median_seconds([ours, lambda theirs=theirs, x=x: theirs(x)], rounds=9)
        print(f"{name}: {a / b:.2f} ({a * 1000:.1f} ms beside {b * 1000:.1f})")


if __name__ == "__main__":
    main()
