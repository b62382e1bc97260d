"""Direct preference optimization: a chat model learns to prefer one reply to another.

Each line of the data is a JSON object with a `prompt`, and the replies `chosen` and `rejected`.
Each of the three is a text or a list of turns. The model is an exporter's folder.

    pip install ".[data]"
    python samples/dpo.py smol preferences.jsonl -o tuned/
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
import transformers

import acdc
from acdc import ops

IGNORED = -100

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("-o", "--output", default="tuned/")
parser.add_argument("--lora", default="*_proj*")
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)


def turns(role, said):
    return [{"role": role, "content": said}] if isinstance(said, str) else said


def batch_of(row):
    """The chosen reply is its first row, and the rejected one its second."""
    ids, targets = [], []
    for said in (turns("assistant", row[name]) for name in ("chosen", "rejected")):
        if said[0]["role"] == "assistant":  # or else it holds its prompt already
            said = turns("user", row["prompt"]) + said
        whole = tokenizer.apply_chat_template(said)["input_ids"]
        prompt = tokenizer.apply_chat_template(said[:-1], add_generation_prompt=True)["input_ids"]
        pairs = enumerate(zip(prompt, whole, strict=False))
        start = next((place for place, (a, b) in pairs if a != b), len(prompt))
        ids.append(whole)
        targets.append([IGNORED] * (start - 1) + whole[start:])  # each place predicts the next

    def padded(rows, fill):
        return np.array([row + [fill] * (max(map(len, ids)) - len(row)) for row in rows])

    mask = padded([[1] * len(row) for row in ids], 0)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "next": padded(targets, IGNORED)}


def log_likelihoods(logits, targets):
    scores = logits.astype(np.float32).reshape(-1, logits.shape[-1])
    losses = ops.SoftmaxCrossEntropyLoss(
        scores, targets.reshape(-1), ignore_index=IGNORED, reduction="none"
    )
    return -losses.reshape(2, -1).sum(1)


def empty(cache):
    _, heads, _, width = cache.shape
    if not isinstance(width, int):  # onnxruntime-genai's builder leaves it open
        config = json.loads((args.model / "genai_config.json").read_bytes())
        width = config["model"]["decoder"]["head_size"]
    return np.zeros((2, heads, 0, width), np.float16 if "float16" in cache.type else np.float32)


def add_references(batches):
    """What the model gives before it trains. So no second model is in memory later."""
    session = onnxruntime.InferenceSession(next(args.model.rglob("model.onnx")))
    for batch in batches:
        feeds = batch | {"position_ids": batch["attention_mask"].cumsum(1) - 1}
        feeds |= {x.name: empty(x) for x in session.get_inputs() if x.name.startswith("past")}
        (logits,) = session.run(["logits"], {x.name: feeds[x.name] for x in session.get_inputs()})
        batch["reference"] = log_likelihoods(acdc.tensor(logits), batch["next"]).numpy()


def dpo(outputs, batch):
    gains = log_likelihoods(outputs["logits"], batch["next"]) - batch["reference"]
    return ops.Softplus(args.beta * (gains[1] - gains[0]))


with args.data.open(encoding="utf-8") as file:
    batches = [batch_of(json.loads(line)) for line in file if line.strip()]
random.Random(0).shuffle(batches)
add_references(batches)
settings = {"optimizer": "adamw", "lr": args.lr, "epochs": args.epochs, "progress": True}
history = acdc.train(args.model, batches, args.output, loss=dpo, lora=args.lora, **settings)
print(f"loss: {history.losses[0]:.4f} at first, {history.epochs[-1].loss:.4f} in the last epoch")
