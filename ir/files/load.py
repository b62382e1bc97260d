"""Reading a model. Large weights stay in their data file until something needs them."""

import codecs
import logging
import os
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from acdc.ir import limits, schemas, verifier, walk
from acdc.ir.errors import Error, did_you_mean, in_file
from acdc.ir.files import data_files, lossless, splice
from acdc.ir.files.skim import skim


@dataclass(frozen=True)
class Held:
    """A model that one step of acdc hands to the next. It may be larger than a ModelProto."""

    model: ir.Model


Given = str | os.PathLike[str] | onnx.ModelProto
"""What a user can name as a model."""
Source = Given | Held

_ZIP = b"PK\x03\x04"

# onnx-ir logs what the verifier then reports as an error.
logging.getLogger("onnx_ir.serde").addHandler(logging.NullHandler())


def path_of(source: Source) -> Path | None:
    if isinstance(source, onnx.ModelProto | Held):
        return None
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}.")
    return Path(source)


def beside(model: Path, part: str) -> Path:
    """The path of a model's companion, such as `NAME.init.onnx` or `NAME.backward.onnx`."""
    return model.with_name(f"{model.name.removesuffix('.onnx')}.{part}.onnx")


def load(source: Source, weights: bool = True, reader: Executor | None = None) -> ir.Model:
    """Loads, sorts and verifies a model. A ModelProto is copied, and never changed.

    Without `weights`, large tensors and those whose data file is missing are `Unread`. A `reader`
    brings them in the background, so the file must stay as it is until that is shut down.
    """
    if isinstance(source, Held):
        return source.model.clone()
    path = path_of(source)
    with in_file(path):
        proto = onnx.ModelProto()
        contents: splice.Contents = {}
        if path is None:
            proto.CopyFrom(source)  # type: ignore[arg-type]
        else:
            proto, contents = _read(path, weights, reader)
        if not proto.HasField("graph") or not proto.opset_import:
            raise Error("it is empty or cut short: it lacks a graph or an opset. Export it again.")
        try:
            model = lossless.from_proto(proto, contents)
            data_files.attach(model, path or Path("model.onnx"), weights)
        except (ir.serde.SerdeError, ValueError, TypeError, LookupError) as error:
            raise Error(f"it is not valid ONNX: {_root_cause(error)} Export it again.") from error
        except (OSError, RuntimeError) as error:  # the second is a loop of symbolic links
            raise Error(f"cannot read its data: {error}.") from error
        limits.check_inlined(model)
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            verifier.sort(graph)
        if any(n.domain == schemas.ACDC for g in walk.every_graph(model) for n in g):
            model.opset_imports.setdefault(schemas.ACDC, 1)
        verifier.verify(model)
        verifier.verify_bodies(model)
        verifier.verify_names(model)
        return model


def as_stored(path: Path) -> onnx.ModelProto:
    """Reads a model as it is, unverified, with large tensors marked as stored elsewhere."""
    with in_file(path):
        return _read(path, weights=False)[0]


def _read(
    path: Path, weights: bool, reader: Executor | None = None
) -> tuple[onnx.ModelProto, splice.Contents]:
    if path.is_dir():
        raise Error(f"it is a folder. Name a model in it, such as {str(path / 'model.onnx')!r}.")
    try:
        if path.stat().st_size > limits.FILE_BYTES or path.is_char_device():
            raise Error(
                "it is no ONNX file, which has at most 2 GB. Larger weights go in a data file."
            )
        with path.open("rb") as file:
            if file.peek().startswith(data_files.LFS_POINTER):
                raise Error(f"it is a Git LFS pointer, not the model. {data_files.LFS_REMEDY}")
            if file.peek().startswith(_ZIP):
                raise Error("it is a zip archive or a PyTorch checkpoint. Export it to ONNX.")
            if path.suffix.lower() == ".onnxtxt":
                return parse(file.read()), {}
            if not file.seekable():
                return splice.cut_out(file.read())
            if not weights:
                return skim(file), {}
            return splice.read(file, os.fstat(file.fileno()).st_size, reader)
    except OSError as error:
        neighbours = (str(other) for other in path.parent.glob("*.onnx*") if other != path)
        hint = did_you_mean(str(path), neighbours) if isinstance(error, FileNotFoundError) else ""
        raise Error(f"cannot read it: {error.strerror}.{hint}") from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise limits.too_deep() from error
        raise Error(
            "it is not an ONNX model, or it is cut short. Export or download it again. "
            "(A model in ONNX's text syntax must be named *.onnxtxt.)"
        ) from error


def parse(content: bytes) -> onnx.ModelProto:
    try:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")  # PowerShell writes the first
        if "\0" in text:  # the parser would take it for the end
            raise Error("it is not text. A binary model must be named *.onnx.")
        limits.check_brackets(text)
        return onnx.parser.parse_model(text)
    except DecodeError as error:
        raise limits.too_deep() from error
    except UnicodeDecodeError as error:
        raise Error("it is not UTF-8 text. Save it as UTF-8.") from error
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0]
        text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        raise Error(f"it is not in ONNX's text syntax: {' '.join(text.split())[:400]}") from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error)[:400].rstrip(".") + "."
