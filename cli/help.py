"""Commands whose `--help` lists the flags in sections, each with an example."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import click

_WIDEST = 100


class Section(NamedTuple):
    title: str
    example: str
    """A whole command, short enough for one line of a narrow terminal."""
    options: Sequence[click.Parameter]
    only_names: bool = False
    """Whether to leave out the descriptions, because another command's help has them."""


class Command(click.Command):
    """A command with the flags of its sections. Only `--help` imports rich-click to draw them."""

    def __init__(self, *args: Any, sections: Sequence[Section] = (), **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.sections = sections
        self.params += [option for section in sections for option in section.options]

    def get_help(self, ctx: click.Context) -> str:
        import rich_click

        panels = [
            rich_click.RichOptionPanel(
                section.title,
                [] if section.only_names else [option.opts[0] for option in section.options],
                help=_introduction(section),
                inline_help_in_title=False,
            )
            for section in self.sections
        ]
        left_out = [o for section in self.sections if section.only_names for o in section.options]
        settings: dict[str, Any] = {
            "name": self.name,
            "help": self.help,
            "epilog": self.epilog,
            "params": [option for option in self.params if option not in left_out],
            "panels": panels,
        }
        drawn = (
            rich_click.RichGroup(commands=self.commands, **settings)
            if isinstance(self, click.Group)
            else rich_click.RichCommand(**settings)
        )
        layout = {
            "theme": "default-slim",  # without borders, an example can be copied
            "max_width": _WIDEST,
            "text_markup": None,
            "text_paragraph_linebreaks": "\n\n",
            "padding_helptext_first_line": (0, 0, 1, 0),
            "commands_before_options": True,
            "options_panel_title": "Help",
            "options_table_column_types": ["opt_all_metavar", "help"],
            "options_table_help_sections": ["help", "required"],
        }
        context = rich_click.RichContext(
            drawn,
            info_name=ctx.command_path,
            help_option_names=ctx.help_option_names,
            rich_help_config=layout,
        )
        text = "\n".join(line.rstrip() for line in drawn.get_help(context).splitlines())
        return re.sub(r"\n{3,}", "\n\n", text).rstrip()


def _introduction(section: Section) -> str:
    names = ", ".join(option.opts[0] for option in section.options)
    # After an empty first line, rich-click leaves the indentation of the others alone.
    return f"\n$ {section.example}" + f"\n{names}" * section.only_names
