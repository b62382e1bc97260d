"""Whisper learns from recordings and their transcripts.

The data is a CSV file with the columns `file_name`, for a WAV file beside it, and `text`. The model
is a folder from `optimum-cli export onnx`, whose encoder and decoder train as one.

    pip install ".[data]" scipy
    python samples/whisper.py whisper-tiny clips/metadata.csv -o tuned/ --language en
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import acdc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("-o", "--output", default="tuned/")
parser.add_argument("--language", help="that of the recordings, if the model knows several")
parser.add_argument("--lora", default="*_proj*")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()
extractor = transformers.AutoFeatureExtractor.from_pretrained(args.model)
task = {"language": args.language, "task": "transcribe"} if args.language else {}
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, **task)


def heard(name):
    rate, sound = wavfile.read(args.data.parent / name)
    if sound.dtype.kind != "f":  # whole numbers, which lie around 128 if they have eight bits
        sound = sound / 2.0 ** (8 * sound.itemsize - 1) - (sound.dtype.kind == "u")
    sound = resample_poly(sound.reshape(len(sound), -1).mean(1), extractor.sampling_rate, rate)
    if len(sound) > extractor.n_samples:
        raise SystemExit(f"{name}: Whisper hears {extractor.chunk_length} seconds. Split the file.")
    return extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")


def batch_of(row):
    """acdc makes the decoder's tokens from the labels, and puts the start token back in front."""
    labels = tokenizer(" " + row["text"].strip())["input_ids"][1:]  # Whisper starts with a space
    features = heard(row["file_name"])["input_features"]
    return {"input_features": features, "labels": np.array([labels])}


with args.data.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
random.Random(0).shuffle(rows)
settings = {"optimizer": "adamw", "lr": args.lr, "epochs": args.epochs, "progress": True}
batches, loss = map(batch_of, rows), "cross-entropy"
history = acdc.train(args.model, batches, args.output, loss=loss, lora=args.lora, **settings)
print(f"loss: {history.losses[0]:.4f} at first, {history.epochs[-1].loss:.4f} in the last epoch")
