"""ResNet-50 learns new classes from a folder of images: handwritten digits.

pip install ".[data]" scikit-learn torch
python samples/tune_images.py
"""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAME = "microsoft/resnet-50"
WORDS = ("zero", "one", "two", "three", "four")
TRAIN = """acdc.cli train resnet --data digits -o tuned/ --head auto --optimizer adamw --lr 0.01
    --epochs 10 --validation 0.25"""


def export(folder):
    """What `optimum-cli export onnx -m microsoft/resnet-50 resnet` writes."""
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(NAME)
    model.config.save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained(NAME).save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            (torch.zeros(1, 3, 224, 224),),
            folder / "model.onnx",
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}},
            dynamo=False,
        )


if __name__ == "__main__":
    digits = load_digits(n_class=len(WORDS))
    for number, (pixels, label) in enumerate(zip(digits.images[:160], digits.target, strict=False)):
        (folder := Path("digits", WORDS[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - pixels * 15).astype(np.uint8)).save(folder / f"{number}.png")
    if not Path("resnet").exists():
        export(Path("resnet"))
    subprocess.run([sys.executable, "-m", *TRAIN.split()], check=True)
