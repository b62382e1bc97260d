"""Whole fine-tuning runs of SmolLM2-135M beside the same in PyTorch: from the command to its end.

optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct FOLDER/smol
python benchmarks/whole_run.py FOLDER [--rounds 3] [lora policy all]

Each run is a cold process: three epochs of 16 chats in batches of 4, with AdamW in float32. It
validates on 4 more chats before the first epoch and after each, and saves the whole model.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCHS, BATCH, TRAINED, HELD_OUT, WORDS, THREADS = 3, 4, 16, 4, 60, 2
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj"]
RATES = {True: 1e-3, False: 2e-5}
RUNS = {"lora": "LoRA", "policy": "LoRA, with an op denied", "all": "all weights"}


def write_chats(folder):
    """Questions on Python, and the first words of what its reference says."""
    prose = {name: re.findall(r"[A-Za-z]+[,.]?", text) for name, text in sorted(topics.items())}
    chats = [
        [
            {"role": "user", "content": f"What does Python's reference say about {name}?"},
            {"role": "assistant", "content": " ".join(words[:WORDS])},
        ]
        for name, words in prose.items()
        if len(words) >= WORDS
    ]
    for name, rows in (("train", chats[:TRAINED]), ("held", chats[TRAINED:][:HELD_OUT])):
        lines = (json.dumps({"messages": turns}) + "\n" for turns in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def in_pytorch(adapts):
    """A plain loop, without the cost of transformers' Trainer, and without checkpoints."""
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype="float32", local_files_only=True
    )
    if adapts:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=LAYERS))

    def rows(name):
        for line in Path(f"{name}.jsonl").read_text(encoding="utf-8").splitlines():
            turns = json.loads(line)["messages"]
            ids = tokenizer.apply_chat_template(turns)["input_ids"]
            asked = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True)
            start = len(asked["input_ids"])
            yield {"input_ids": ids, "labels": [-100] * start + ids[start:-1] + [-100]}

    def batches(name):
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        return torch.utils.data.DataLoader(list(rows(name)), BATCH, True, collate_fn=collate)

    def validate():
        with torch.no_grad():
            return np.mean([model.eval()(**x, use_cache=False).loss.item() for x in held_out])

    training, held_out = batches("train"), batches("held")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(weights, RATES[adapts]), [validate()]
    for _ in range(EPOCHS):
        for batch in training:
            model.train()(**batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(validate())
    (model.merge_and_unload() if adapts else model).save_pretrained("out")
    tokenizer.save_pretrained("out")
    Path("metrics.jsonl").write_text("\n".join(json.dumps({"validation_loss": x}) for x in losses))


def acdc_command(folder, adapts):
    flags = f"""--data train.jsonl --validation held.jsonl -o out/ --metrics metrics.jsonl
        --optimizer adamw --lr {RATES[adapts]} --epochs {EPOCHS} --batch-size {BATCH}
        --threads {THREADS}"""
    layers = [word for name in LAYERS * adapts for word in ("--lora", f"*.{name}")]
    return ["-m", "acdc.cli", "train", folder.resolve() / "smol", *flags.split(), *layers]


def pytorch_command(adapts):
    return [Path(__file__).resolve(), "--peer", str(int(adapts))]


def measured(command, denies):
    """Its seconds, its peak in megabytes, and its first and last validation loss."""
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(folder := Path(scratch))
        if denies:
            (folder / "acdc.toml").write_text('policy.deny = ["Det"]\n')
        with (folder / "log").open("w") as log:
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, *command], cwd=folder, stderr=log, stdout=log)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            sys.exit((folder / "log").read_text())
        records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        losses = [one["validation_loss"] for one in records if "validation_loss" in one]
    return seconds, usage.ru_maxrss / 1024, losses[0], losses[-1]


def main(folder, names, rounds):
    print("| acdc / PyTorch | time, s | peak, MB | validation loss |\n" + "| --- " * 4 + "|")
    for name in names:
        commands = acdc_command(folder, name != "all"), pytorch_command(name != "all")
        turns = [[measured(one, name == "policy") for one in commands] for _ in range(rounds)]
        ours, theirs = np.median(turns, axis=0)
        cells = [
            f"{ours[n]:.{d}f} / {theirs[n]:.{d}f} = {ours[n] / theirs[n]:.2f}"
            for n, d in ((0, 1), (1, 0))
        ]
        cells.append(" / ".join(f"{x[2]:.3f} to {x[3]:.3f}" for x in (ours, theirs)))
        print(f"| {RUNS[name]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        sys.exit(in_pytorch(sys.argv[2] == "1"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_intermixed_args()
    main(given.folder, given.runs, given.rounds)
