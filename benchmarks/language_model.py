"""LoRA on SmolLM2-135M beside PEFT, and a new head on ResNet-50 beside its forward pass.

optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct FOLDER/smol
optimum-cli export onnx -m microsoft/resnet-50 FOLDER/resnet
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
    -o FOLDER/genai -p int4 -e cpu --extra_options hf_token=false
python benchmarks/language_model.py FOLDER [--peer float32] [steps growth head int8]

Each contender has a process of its own, whose start and peak count from its first import.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers
from memory import THREADS, alone, megabytes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj"]
TUNING = {"loss": "cross-entropy", "shift": True, "optimizer": "adamw", "lr": 1e-3, "rank": 8}


def tokens(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "smol" / "tokenizer.json"))
    return np.array(tokenizer.encode(topics["specialnames"]).ids)[None]


def timed(start, step, count):
    """Seconds to be ready, seconds for a step after the first, and the peak."""
    ready, times = time.perf_counter() - start, []
    for _ in range(count):
        before = time.perf_counter()
        step()
        times.append(time.perf_counter() - before)
    return ready, statistics.median(times[1:] or times), megabytes("VmHWM")


def with_acdc(folder, ids, count, flags):
    start = time.perf_counter()
    import acdc

    def batch(ids):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "target": ids}
        if folder.name != "genai":
            feeds["position_ids"] = np.arange(ids.size)[None]
        caches = (f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value"))
        return feeds | dict.fromkeys(caches, np.zeros((1, 3, 0, 64), np.float32))

    flags |= {"lora": "*attn.*_proj", "inputs": batch(ids[:, :128]), **TUNING}
    step = acdc.rewrite(folder / "model.onnx", grad="logits", **flags)
    session, feeds = acdc.Session(step, threads=THREADS), batch(ids)
    del step
    return timed(start, lambda: session.run(feeds, ["loss"]), count)


def with_peft(ids, count, dtype, checkpointed):
    start = time.perf_counter()
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=LAYERS)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step():
        model(given := torch.tensor(ids), labels=given, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(start, step, count)


def steps(folder, peer):
    efficient = {"outputs": "loss"}
    rows = [
        ("smol", 512, {}, "float32"),
        ("smol", 512, efficient, "float32"),
        ("smol", 512, efficient | {"precision": "int8"}, peer),
        ("genai", 1024, efficient | {"recompute": True}, peer),
    ]
    print("| export | tokens | flags | PEFT in | start, s | step, s | peak, MB |")
    for export, length, flags, dtype in rows:
        ids = tokens(folder)[:, :length]
        turns = [
            (
                alone(with_acdc, folder / export, ids, 4, flags),
                alone(with_peft, ids, 4, dtype, "recompute" in flags),
            )
            for _ in range(ROUNDS)
        ]
        ours, theirs = np.median(turns, axis=0)
        cells = (f"{a:.4g} / {b:.4g} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        print(f"| {export} | {length} | {flags} | {dtype} | {' | '.join(cells)} |", flush=True)


def growth(folder, peer):
    flags = {"outputs": "loss", "recompute": True}
    for length in (1024, 2048, 4096):
        *_, peak = alone(with_acdc, folder / "genai", tokens(folder)[:, :length], 1, flags)
        print(f"{length} tokens: {peak:.0f} MB", flush=True)


def head(folder, peer, count=512):
    import transformers
    from PIL import Image
    from sklearn.datasets import load_sample_images
    from timing import open_session

    import acdc

    photos, random = load_sample_images().images, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for number, (top, left) in enumerate(random.integers(0, 160, (count, 2))):
            (place := Path(scratch, "photos", str(number % 2))).mkdir(parents=True, exist_ok=True)
            crop = photos[number % 2][top : top + 256, left : left + 384]
            Image.fromarray(crop).save(place / f"{number}.jpg")
        processor = transformers.AutoImageProcessor.from_pretrained(folder / "resnet")
        start, files = time.perf_counter(), sorted(Path(scratch).rglob("*.jpg"))
        session = open_session(folder / "resnet" / "model.onnx", THREADS)
        for part in np.array_split(files, count // 8):
            pixels = processor(list(map(Image.open, part)))["pixel_values"]
            session.run(None, {"pixel_values": np.stack(pixels)})
        middle, flags = time.perf_counter(), {"optimizer": "adamw", "threads": THREADS}
        acdc.train(
            folder / "resnet", place.parent, f"{scratch}/out/", head="auto", epochs=10, **flags
        )
        forward, trained = middle - start, time.perf_counter() - middle
    print(f"Ten epochs: {trained:.1f} s. A forward pass: {forward:.1f} s, {trained / forward:.2f}")


def int8(folder, peer):
    import acdc

    rows = tokens(folder)[0, : 48 * 128].reshape(48, 128)
    data = {"input_ids": rows, "attention_mask": np.ones_like(rows), "target": rows}
    flags = {"lora": "*attn.*_proj", "batch_size": 1, "validation": 0.25, "threads": THREADS}
    for precision in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as out:
            run = acdc.train(folder / "smol", data, out, precision=precision, **TUNING, **flags)
        before, after = (epoch.validation_loss for epoch in run.epochs)
        print(f"{precision}: held-out loss {before:.4f} to {after:.4f}.", run.narrowing or "")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, growth, head, int8)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peer", default="bfloat16", help="float32 suits a CPU without bfloat16.")
    given = parser.parse_intermixed_args()
    for name in given.parts:
        parts[name](given.folder, given.peer)
