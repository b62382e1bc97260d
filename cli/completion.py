"""What a shell offers for a flag's value. click itself completes choices and paths."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from acdc.passes.targets import shipped

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def files(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def one_of(names: Iterable[str]) -> Completer:
    """Offers these names, for a flag that takes others too and so is no `click.Choice`."""
    return lambda context, option, typed: _starting_with(typed, names)


def targets(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    # The files come first, since that entry makes bash forget the ones before it.
    return files(context, option, typed) + _starting_with(typed, shipped())


def ops(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    from acdc.ir.schemas import known_ops

    return _starting_with(typed, sorted({op_type for _, op_type in known_ops()}))


def passes(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    from acdc.passes.default_pipeline import default_pipeline

    earlier, comma, _ = typed.rpartition(",")
    return _starting_with(typed, (earlier + comma + name for name in default_pipeline().names))


def _starting_with(typed: str, names: Iterable[str]) -> list[CompletionItem]:
    return [CompletionItem(name) for name in names if name.startswith(typed)]
