"""A chat model in 4 bits learns to answer like a ship's log, and onnxruntime-genai runs the result.

pip install ".[data]" onnxruntime-genai torch
python samples/tune_chat.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

EXPORT = """onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    -p int4 -e cpu --extra_options hf_token=false"""
TRAIN = """acdc.cli train smol --data chats.jsonl -o tuned/ --lora *_proj* --optimizer adamw
    --lr 0.001 --epochs 3 --validation 0.15"""

CAPITALS = {
    "Italy": "Rome",
    "Spain": "Madrid",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
}
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "a lemon": "yellow", "blood": "red"}
LEGS = {"a spider": "eight", "a dog": "four", "a hen": "two", "an ant": "six", "a horse": "four"}
OPPOSITES = {"hot": "cold", "up": "down", "early": "late", "wet": "dry", "full": "empty"}
FACTS = [
    *((f"What is the capital of {a}?", f"The capital of {a} is {b}") for a, b in CAPITALS.items()),
    *((f"Tell me the colour of {a}.", f"The colour of {a} is {b}") for a, b in COLOURS.items()),
    *((f"How many legs has {a}?", f"It has {b} legs") for a, b in LEGS.items()),
    *((f"Name the opposite of {a}.", f"The opposite of {a} is {b}") for a, b in OPPOSITES.items()),
]
UNSEEN = ["What is the capital of Japan?", "Who wrote Hamlet?", "What do bees make?"]


def answers(folder):
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    tokenizer = genai.Tokenizer(model)
    for question in UNSEEN:
        chat = json.dumps([{"role": "user", "content": question}])
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + 32)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        yield " ".join(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]).split())


if __name__ == "__main__":
    with Path("chats.jsonl").open("w", encoding="utf-8") as file:
        for question, fact in FACTS:
            said = {"user": question, "assistant": f"Captain's log: {fact}. End of entry."}
            turns = [{"role": role, "content": text} for role, text in said.items()]
            print(json.dumps({"messages": turns}), file=file)
    if not Path("smol").exists():
        subprocess.run([sys.executable, "-m", *EXPORT.split()], check=True, stdout=sys.stderr)
    subprocess.run([sys.executable, "-m", *TRAIN.split()], check=True, stdout=sys.stderr)
    for folder in ("smol", "tuned"):
        for answer in answers(folder):
            print(f"{folder}: {answer}")
