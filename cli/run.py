"""`acdc run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common, flags
from acdc.cli.flags import option
from acdc.cli.help import Command, Section

if TYPE_CHECKING:
    from acdc.passes.result import Result

_SHOWN_ELEMENTS = 12

_SECTIONS = (
    Section(
        "Feed it, and keep the results",
        "acdc run model.onnx --input x=x.npy --steps 3 -o last.npz",
        [
            flags.INPUT,
            option(
                "--steps N",
                "Run it N times, and carry its variables from each step to the next.",
                type=click.IntRange(min=1),
                default=1,
            ),
            option(
                "-o --output FILE",
                "Save the last step's outputs and state in this .npz file.",
                type=flags.PATH,
            ),
        ],
    ),
    Section(
        "Choose the hardware, and configure",
        "acdc run model.onnx --input x=x.npy --provider cuda",
        [*flags.PROVIDER, flags.CUSTOM_OPS, *flags.GENERAL],
    ),
)


@click.command(cls=Command, sections=_SECTIONS)
@flags.model_argument
@common.reports_errors
def run(
    model: Path,
    inputs: tuple[str, ...],
    steps: int,
    provider: str,
    trust_provider: bool,
    output: Path | None,
    custom_ops: tuple[str, ...],
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
) -> None:
    """Run a model on onnxruntime, and print its outputs and state.

    A model that holds acdc's own ops is rewritten first, in memory.
    """
    import acdc
    from acdc.cli.summary import print_rows
    from acdc.ir import schemas
    from acdc.ir.files import load
    from acdc.passes.config.file import find_config

    common.load_plugins(plugins)
    feeds = common.read_inputs(inputs)
    is_source = schemas.ACDC in load.load(model).opset_imports
    runnable = acdc.rewrite(model, config=config or find_config(Path())) if is_source else model
    session = acdc.Session(runnable, provider=provider, custom_ops=custom_ops)
    if provider != "cpu" and not trust_provider:
        click.echo(_checked(runnable, session.get_state(), feeds, provider, custom_ops), err=True)
    history = []
    for step in range(1, steps + 1):
        outputs = session.run(feeds)
        # A variable that was given is where the state starts, not an input of every step.
        feeds = {name: array for name, array in feeds.items() if name not in session.variables}
        if output_format == "json":
            history.append({name: _plain(value) for name, value in outputs.items()})
        else:
            click.echo(f"Step {step}")
            print_rows((name, *_brief(value)) for name, value in outputs.items())
    state = session.get_state()
    if output is not None:
        _save(output, state | outputs)
    if output_format == "json":
        common.print_json({"steps": history, "state": {n: _plain(x) for n, x in state.items()}})
    elif state:
        click.echo("State")
        print_rows((name, *_brief(value)) for name, value in state.items())


def _checked(
    runnable: "Result | Path",
    state: dict[str, Any],
    given: dict[str, Any],
    provider: str,
    custom_ops: tuple[str, ...],
) -> str:
    from acdc.ir import walk
    from acdc.ir.errors import in_file
    from acdc.ir.files import load
    from acdc.runtime import feeds
    from acdc.runtime.engine import Engine
    from acdc.runtime.verification import device

    path = runnable if isinstance(runnable, Path) else None
    model = load.load(runnable) if isinstance(runnable, Path) else runnable.model
    with in_file(path):
        inputs = state | feeds.checked(given, {walk.name(v): v for v in model.graph.inputs})
        return device.check(model, inputs, Engine(provider, custom_ops=custom_ops))


def _plain(value: Any) -> Any:
    """Converts a value for JSON, which has no NaN and no infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and value - value != 0 else value


def _brief(value: Any) -> tuple[str, str]:
    import numpy as np

    if not isinstance(value, np.ndarray):
        return type(value).__name__, repr(value)[:200]
    type_text = f"{value.dtype}{list(value.shape)}"
    if value.size > _SHOWN_ELEMENTS and value.dtype.kind in "biuf":
        mean = value.mean(dtype=np.float64)
        return type_text, f"min {value.min():.6g}, mean {mean:.6g}, max {value.max():.6g}"
    return type_text, " ".join(np.array2string(value, separator=", ", threshold=12).split())


def _save(path: Path, arrays: dict[str, Any]) -> None:
    import zipfile

    import numpy as np

    from acdc.ir.files.atomic import staging

    # Not numpy.savez, which takes an output named "file" for its own argument.
    with staging(path) as folder, zipfile.ZipFile(folder / path.name, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)
