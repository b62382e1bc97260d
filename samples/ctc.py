"""A speech recognizer such as wav2vec 2.0 learns from recordings, by the CTC loss.

The data is a CSV file with the columns `file_name`, for a WAV file beside it, and `text`. The model
is a folder from `optimum-cli export onnx`.

    pip install ".[data]" scipy
    python samples/ctc.py wav2vec2 clips/metadata.csv -o tuned/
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
from acdc import ops

NEVER = -1e9  # the logarithm of zero, but with a gradient

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("-o", "--output", default="tuned/")
parser.add_argument("--lora", default="*_proj*")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()
extractor = transformers.AutoFeatureExtractor.from_pretrained(args.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)


def heard(name):
    rate, sound = wavfile.read(args.data.parent / name)
    if sound.dtype.kind != "f":  # whole numbers, which lie around 128 if they have eight bits
        sound = sound / 2.0 ** (8 * sound.itemsize - 1) - (sound.dtype.kind == "u")
    sound = resample_poly(sound.reshape(len(sound), -1).mean(1), extractor.sampling_rate, rate)
    return dict(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np"))


def batch_of(row):
    """One recording, since padding would change what some of these models hear."""
    spellings = (row["text"], row["text"].upper(), row["text"].lower())
    encoded = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in spellings)
    letters = next((ids for ids in encoded if tokenizer.unk_token_id not in ids), None)
    if not letters:
        raise SystemExit(f"{row['file_name']}: write {row['text']!r} in the model's letters only.")
    # A path goes through the letters, with a blank around each.
    states = np.full(2 * len(letters) + 1, tokenizer.pad_token_id)
    states[1::2] = letters
    # It may skip a blank, unless that parts two equal letters.
    skips = np.full(len(states), NEVER, np.float32)
    skips[2:][states[2:] != states[:-2]] = 0
    starts = np.where(np.arange(len(states)) == 0, 0, NEVER).astype(np.float32)
    paths = {"states": states, "skips": skips, "starts": starts, "length": np.float32(len(letters))}
    return heard(row["file_name"]) | {name: x[None] for name, x in paths.items()}


def ctc(outputs, batch):
    """The forward algorithm: `paths` has the log-probability of being in each state by now."""

    def advance(paths, frame):
        earlier = ops.Pad(paths, [2, 0], NEVER)
        ways = [paths, earlier[1:-1], earlier[:-2] + batch["skips"][0]]
        stacked = ops.Concat(*(way[None] for way in ways), axis=0)
        paths = ops.ReduceLogSumExp(stacked, [0], keepdims=0) + frame
        return paths, paths[-2:]

    frames = ops.Gather(ops.LogSoftmax(outputs["logits"][0]), batch["states"][0], axis=1)
    _, finished = acdc.scan(advance, batch["starts"][0], frames)
    total = ops.ReduceLogSumExp(finished[-1], keepdims=0)
    acdc.assert_that(total > NEVER / 2, "a recording is too short for its text")
    return -total / batch["length"][0]


with args.data.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
random.Random(0).shuffle(rows)
settings = {"optimizer": "adamw", "lr": args.lr, "epochs": args.epochs, "progress": True}
batches = map(batch_of, rows)
history = acdc.train(args.model, batches, args.output, loss=ctc, lora=args.lora, **settings)
print(f"loss: {history.losses[0]:.4f} at first, {history.epochs[-1].loss:.4f} in the last epoch")
