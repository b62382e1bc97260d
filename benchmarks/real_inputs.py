"""Inputs for the exports as their users would feed them: prose, photographs, pages and speech."""

import subprocess
import tempfile
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images
from transformers import AutoTokenizer

PROSE = [" ".join(topics[name].split()) for name in ("while", "lambda", "truth", "import")]
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def texts(repository, *more):
    """From Python's reference, padded to the longest."""
    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [text[:length] for text, length in zip(PROSE, (60, 200, 400, 130), strict=True)]
    found = tokenizer(rows, padding=True, return_tensors="np", return_token_type_ids=True)
    return [{name: found[name] for name in ("input_ids", "attention_mask", *more)}]


def photographs(name, side, scale):
    """The two that scikit-learn ships, one at a time."""
    images = (Image.fromarray(x).resize((side, side)) for x in load_sample_images().images)
    return [{name: _planes([scale(np.asarray(image))])} for image in images]


def standardized(pixels):
    return (pixels / 255 - MEAN) / DEVIATION


def pages(height, width, lines):
    def page(text):
        image = Image.new("RGB", (width, height), "white")
        font, letters = ImageFont.load_default(int(height / lines * 0.6)), width // 10
        for line in range(lines):
            words = text[line * letters : (line + 1) * letters]
            ImageDraw.Draw(image).text((4, 4 + line * height / lines), words, "black", font)
        return np.asarray(image) / 127.5 - 1

    return [{"x": _planes([page(text) for text in PROSE[:2]])}]


def speech(rate, seconds=1.0):
    """It needs espeak-ng."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["espeak-ng", "-w", path := Path(folder, "s.wav"), PROSE[0][:200]], check=True
        )
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            places = np.arange(int(rate * seconds)) * file.getframerate() / rate
    return np.float32(np.interp(places, np.arange(len(samples)), samples))[None]


def _chunks_of_speech():
    state = np.zeros((2, 4, 128), np.float32)
    return [
        {
            "input": speech(rate)[0, -4 * size :].reshape(4, size),
            "state": state,
            "sr": np.array(rate),
        }
        for rate, size in ((16_000, 576), (8000, 288))
    ]


def _planes(images):
    return np.ascontiguousarray(np.moveaxis(images, -1, 1), np.float32)


_BERT = "sentence-transformers/all-MiniLM-L6-v2"
REAL = {
    "minilm": lambda: texts(_BERT, "token_type_ids"),
    "bert-dynamo": lambda: texts(_BERT),
    "distilbert": lambda: texts(_BERT),
    "distilgpt2": lambda: texts("distilbert/distilgpt2"),
    "t5-encoder": lambda: texts("google-t5/t5-small"),
    "llama": lambda: texts("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "resnet18": lambda: photographs("pixel_values", 224, standardized),
    "dinov2": lambda: photographs("pixel_values", 224, standardized),
    "orientation": lambda: photographs("x", 224, standardized),
    "yolov8": lambda: photographs("images", 320, lambda pixels: pixels / 255),
    "yolox": lambda: photographs("images", 416, lambda pixels: pixels),
    "ocr-detector": lambda: pages(256, 320, 8),
    "ocr-reader": lambda: pages(48, 320, 1),
    "wav2vec2": lambda: [{"input_values": (x := speech(16_000, 2)) / x.std()}],
    "silero-vad": _chunks_of_speech,
}
"""For some of the exports, a function that gives a few batches."""
