"""An adapter goes from PEFT to acdc, is trained by both, and comes back.

pip install ".[data]" onnxruntime-genai peft
python samples/peft_adapter.py [FOLDER]

FOLDER is a float export of SmolLM2-135M-Instruct. By default, onnxruntime-genai's builder makes it.
"""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import peft
import torch
import transformers

import acdc

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = f"""onnxruntime_genai.models.builder -m {NAME} -o smol -p fp32 -e cpu
    --extra_options hf_token=false disable_qkv_fusion=true"""
STEPS, LENGTH, RATE = 20, 32, 3e-4


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def losses_of_peft(batches):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(pretrained(), config)
    model.save_pretrained("start")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    for batch in batches:
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def logits_of_onnx(path, ids):
    session = onnxruntime.InferenceSession(path)
    known = {
        "input_ids": ids,
        "attention_mask": 0 * ids + 1,
        "position_ids": np.arange(LENGTH)[None],
    }
    no_past = np.zeros((1, 3, 0, 64), np.float32)
    return session.run(
        ["logits"], {x.name: known.get(x.name, no_past) for x in session.get_inputs()}
    )[0]


if __name__ == "__main__":
    if not sys.argv[1:]:
        subprocess.run([sys.executable, "-m", *EXPORT.split()], check=True, stdout=sys.stderr)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(topics["assignment"]).input_ids
    rows = torch.tensor(tokens[: STEPS * LENGTH]).reshape(STEPS, 1, LENGTH)
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in rows]
    theirs = list(losses_of_peft(batches))

    ours = acdc.train(
        *(sys.argv[1:] or ["smol"]),
        batches,
        "tuned/",
        load="start",
        loss="cross-entropy",
        shift=True,
        optimizer="adamw",
        lr=RATE,
        adapters="trained",
        adapter_format="peft",
    ).losses
    largest = np.abs(np.subtract(ours, theirs)).max()
    print(f"The {STEPS} losses differ from PEFT's by at most {largest:.0e}")

    with torch.no_grad():
        wanted = peft.PeftModel.from_pretrained(pretrained(), "trained")(rows[0]).logits.numpy()
    found = logits_of_onnx("tuned/model.onnx", rows[0].numpy())
    print(f"With that adapter, PEFT's logits differ by at most {np.abs(found - wanted).max():.0e}")
