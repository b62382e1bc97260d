"""The plan, a bar on a terminal, and a line for each epoch. All go to stderr."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from acdc.ir.errors import printable
from acdc.runtime.training.history import Epoch
from acdc.runtime.training.plan import Plan


class Display:
    def __init__(self, done: int, steps: int | None, shown: bool, plan: Plan | None = None) -> None:
        self._console = Console(stderr=True, quiet=not shown, highlight=False)
        for title, text in plan.lines().items() if plan else ():
            self._console.out(printable(f"{title + ':':9}{text}"))
        self._bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=steps, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *failure: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, rows: int) -> None:
        self._bar.update(self._task, advance=rows, description="rows through the frozen layers")

    def step(self, loss: float) -> None:
        self._bar.update(self._task, advance=1, description=f"loss {loss:.4g}")

    def epoch(self, epoch: Epoch) -> None:
        figures = (
            ("loss {:.4g}", epoch.loss),
            ("validation loss {:.4g}", epoch.validation_loss),
            ("accuracy {:.1%}", epoch.validation_accuracy),
        )
        known = ", ".join(form.format(x) for form, x in figures if x is not None)
        self._console.out(f"Epoch {epoch.number}: {known}")
