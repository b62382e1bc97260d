"""The names under which loaders look for the files of a model. Each table holds globs."""

import re
from collections.abc import Iterable
from pathlib import Path

MODEL, CONFIG, GENAI_CONFIG = "model.onnx", "config.json", "genai_config.json"
SETTINGS = (
    *(CONFIG, GENAI_CONFIG, "generation_config.json", "inference_model.json"),
    *("ort_config.json", "quantize_config.json", "quant_config.json"),
)
SENTENCES = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json")
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "vocab-???.json", "target_vocab.json", "entity_vocab.json"),
    *("merges.txt", "bpe.codes", "normalizer.json", "tekken.json", "*.tiktoken", "*.spm"),
    *(
        "tokenizer.model",
        "tokenizer.model.v*",
        "spiece.model",
        "sentencepiece*.model",
        "spm*.model",
    ),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR = ("*processor_config.json", "speech_processor.json", "vision_processor.json")
"""The settings for images and sound."""
PAPERS = (
    *("README", "README.md", "[Mm]odel_[Cc]ard.md", "MODEL_CARD*", "modelcard.json"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e", "[Ll]icen[cs]e.md", "[Ll]icen[cs]e.txt"),
    *("COPYING*", "NOTICE*", "USE_POLICY*"),
)
CODE = tuple(
    f"{part}_*.py"
    for part in ("configuration", "modeling", "tokenization", "processing", "image_processing")
)
"""What an `auto_map` leads to, with the files that those import."""
OTHER_WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack"),
)
_PRECISION = re.compile(r"_(quantized|optimized|O\d|fp16|bnb4|q\d(f16)?|q?u?int[48](_\w+)?)$")


def found(folder: Path, globs: Iterable[str]) -> list[Path]:
    """The visible files that match any glob, with links, of which the Hub's cache is made."""
    files = {file for glob in globs for file in folder.glob(glob) if file.is_file()}
    return sorted(file for file in files if not file.name.startswith("."))


def without_precision(model: Path) -> str:
    """A model's stem without a suffix such as `_fp16`, by which loaders choose among variants."""
    return _PRECISION.sub("", model.stem)


def is_inside(name: str) -> bool:
    """Whether a path that a file gives stays in its folder."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name
