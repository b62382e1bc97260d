"""Gives a trained model's folder the tokenizer or the image settings that prepared its data."""

from pathlib import Path
from typing import Any

from acdc.ir.errors import Error
from acdc.runtime.folders import names
from acdc.runtime.folders.contents import Contents
from acdc.runtime.readers.request import Request, library

_OF_TOKENS = names.TOKENIZER, Path("tokenizer_config.json"), ("tokenizer_class",)
_OF_IMAGES = (
    names.PROCESSOR,
    Path("preprocessor_config.json"),
    ("image_processor_type", "feature_extractor_type"),
)


def add(contents: Contents, request: Request, output: Path) -> None:
    """Adds the processor's files, as copies: others may not read what transformers would save."""
    globs, settings, class_keys = _OF_TOKENS if request.takes_tokens else _OF_IMAGES
    if not (source := Path(request.processor)).is_dir():
        _loaded(request)
        source = _in_the_cache(request.processor, settings.name, *names.TOKENIZER)
    if not names.found(source, globs):
        return
    contents.take(source, globs)
    is_named = any(map(contents.settings(settings).get, class_keys))
    has_settings = request.takes_tokens or settings in contents.others
    if has_settings and not is_named and source.resolve() != output.resolve():
        # Its class followed from a config.json that does not come along.
        contents.change(settings, {class_keys[0]: type(_loaded(request)).__name__})


def _loaded(request: Request) -> Any:
    return request.tokenizer if request.takes_tokens else request.image_processor


def _in_the_cache(name: str, *files: str) -> Path:
    for file in (*files, "processor_config.json"):
        if isinstance(found := library("huggingface_hub").try_to_load_from_cache(name, file), str):
            return Path(found).parent
    raise Error(f"the files of {name!r} are not in the Hub's cache. Give --processor a folder.")
