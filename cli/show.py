"""`acdc show`."""

from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common
from acdc.cli.flags import GENERAL, PATH, model_argument, option
from acdc.cli.help import Command, Section
from acdc.cli.rewrite import chosen_pipeline, shaping_options
from acdc.ir.errors import printable

if TYPE_CHECKING:
    import onnx_ir as ir

    from acdc.ir.effects.table import Effects

_SECTIONS = (
    Section(
        "List names for the flags of other commands",
        "acdc show model.onnx --weights",
        [
            option("--values GLOB", "List the values whose names match, with their types."),
            option("--weights", "List the weights, and the layers that --lora can adapt."),
        ],
    ),
    Section(
        "Draw the graph",
        "acdc show model.onnx --html page.html",
        [option("--html FILE", "Write one HTML page that draws the graph.", type=PATH)],
    ),
    Section(
        "Draw what each pass does, with these flags of `acdc rewrite`",
        "acdc show model.onnx --html page.html --deny Tanh",
        shaping_options(),
        only_names=True,
    ),
    Section("Configure", "acdc show model.onnx --format json", GENERAL),
)


@click.command(cls=Command, sections=_SECTIONS)
@model_argument
@common.reports_errors
def show(
    model: Path,
    values: str | None,
    weights: bool,
    html: Path | None,
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Print a model's nodes and totals, list its names, or draw it.

    Each node comes with its side effects and what it waits for. The totals come last: the
    parameters, the size, and the arithmetic by op. --shape sets the open sizes for that count.
    """
    from acdc.cli import totals
    from acdc.cli.summary import print_rows
    from acdc.ir import printer
    from acdc.ir.errors import Error, in_file
    from acdc.ir.files import load
    from acdc.passes.config.file import find_config
    from acdc.passes.config.layers import read_config
    from acdc.passes.context import Context
    from acdc.passes.prepare.normalize import normalize
    from acdc.runtime.folders.folder import Folder

    if model.is_dir() and len(models := Folder.of(model).trained) == 1:
        (model,) = models
    config, given = config or find_config(Path()), _given_flags()
    if html is not None:
        if weights or values is not None:
            raise Error("--values and --weights print lists. Leave them out, or --html.")
        _write_page(model, html, config, plugins, flags if given else None)
        if output_format == "json":
            common.print_json({"output": str(html)})
        else:
            click.echo(printable(f"Wrote {html}"))
        return
    is_listing = weights or values is not None
    if refused := [flag for flag in given if is_listing or flag != "--shape"]:
        raise Error(f"{refused[0]} needs --html FILE here. To write a model, use `acdc rewrite`.")
    common.load_plugins(plugins)
    context = Context() if config is None else Context(read_config(config, model))
    loaded = load.load(model)
    with in_file(model):
        if is_listing:
            rows = _weights(loaded, values or "*") if weights else _values(loaded, values or "*")
            if output_format == "json":
                common.print_json(rows)
            else:
                print_rows(list(row.values()) for row in rows)
            return
        normalize(loaded, context)
        effects = context.effects(loaded)
        text = printer.model_text(loaded, effects)
        waits = _effects(loaded, effects) if output_format == "json" else None
        try:
            counted = totals.totals(loaded, model, flags["shape"])
            remarks = [*totals.lines(counted)]
        except Error as error:  # the nodes of a faulty model are still worth seeing
            if flags["shape"]:
                raise
            counted, remarks = None, [f"no totals: {' '.join(error.args[0].split())}"]
        if output_format == "json":
            facts = {"text": text, "effects": waits, "totals": counted and asdict(counted)}
            common.print_json(facts)
        else:
            click.echo(printable("\n# ".join([text, *remarks])))


def _given_flags() -> list[str]:
    source = click.get_current_context().get_parameter_source
    return [
        option.opts[0]
        for option in shaping_options()
        if source(option.name or "") is click.core.ParameterSource.COMMANDLINE
    ]


def _write_page(
    model: Path,
    file: Path,
    config: Path | None,
    plugins: tuple[str, ...],
    flags: dict[str, Any] | None,
) -> None:
    from acdc.cli import page
    from acdc.ir.errors import Error
    from acdc.ir.files.atomic import check_writable

    check_writable(file)
    if model.is_dir():
        raise Error(f"{model}: it is a folder. Name a model in it.")
    if file.exists() and model.exists() and file.samefile(model):
        raise Error("--html names the model itself. Name the page to write.")
    if flags is None:
        common.load_plugins(plugins)
        page.write_model(file, model, config)
        return
    if flags["data"] and not flags["quantize"]:
        raise Error("--data needs --quantize here.")
    if flags["inputs"] and not (flags["quantize"] or flags["precision"] == "int8"):
        raise Error("--input needs --quantize or --precision int8 here.")
    pipeline = chosen_pipeline(plugins, flags.pop("passes"))
    flags |= {"config": config, "inputs": common.read_inputs(flags["inputs"]), "progress": True}
    page.write_rewrite(file, model, pipeline, flags)


def _values(model: "ir.Model", pattern: str) -> list[dict[str, str]]:
    from acdc.ir import ops, printer, walk
    from acdc.ir.errors import Error, did_you_mean
    from acdc.ir.shapes import Shapes

    shapes, every = Shapes(model), [value for value in walk.values(model.graph) if value.name]
    rows = []
    for value in every:
        if value.name == pattern or fnmatchcase(walk.name(value), pattern):
            node = value.producer()
            origin = "initializer" if value.is_initializer() else "input"
            type_text = printer.type_text(shapes[value].type, shapes.description(value))
            rows.append(
                {
                    "name": walk.name(value),
                    "type": type_text,
                    "from": ops.name_of(node) if node else origin,
                }
            )
    if not rows:
        raise Error(
            f"--values {pattern!r} matches no value.{did_you_mean(pattern, map(walk.name, every))}"
        )
    return rows


def _weights(model: "ir.Model", pattern: str) -> list[dict[str, str]]:
    from acdc.ir import functions, names, ops, printer, walk
    from acdc.passes.training import lora
    from acdc.passes.weights import naming, roles, stores

    functions.inline(model)
    stores.gather(model)  # as --grad does, so that the names are the ones that it takes
    names.settle(model)
    layers: dict[ir.Value, list[lora.Layer]] = {}
    for layer in lora.layers(model):
        layers.setdefault(layer.weight, []).append(layer)
    stored = dict.fromkeys([*model.graph.initializers.values(), *layers])
    named = {v: naming.names_of(v) for v in stored if v in layers or roles.is_weight(v)}
    rows = []
    for value in naming.matching(pattern, named):
        adaptable = layers.get(value, [])
        uses = (node for node, _ in roles.final_uses(value))
        users = uses if roles.is_weight(value) else (layer.node for layer in adaptable)
        flags = [f"--lora {layer.names[0]}" for layer in adaptable]
        best = named[value].own[0]
        rows.append(
            {
                "name": walk.name(value),
                "alias": "" if best == value.name else best,
                "type": printer.type_text(value.type, value.shape),
                "used_by": ", ".join(dict.fromkeys(map(ops.describe, users))),
                "lora": " ".join(dict.fromkeys(flags)),
            }
        )
    return rows


def _effects(model: "ir.Model", effects: "Effects") -> list[dict[str, Any]]:
    from acdc.ir import ops, printer, walk

    found = []
    for graph in walk.graphs(model.graph):
        waits = printer.waits(graph, effects)
        found += [
            {
                "node": ops.describe(node),
                "graph": graph.name,
                "effects": [str(effect) for effect in effects.of(node)],
                "after": [{"node": ops.describe(n), "why": why} for n, why in waits[node].items()],
            }
            for node in graph
            if effects.of(node) or waits[node]
        ]
    return found
