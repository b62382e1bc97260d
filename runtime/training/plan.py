"""What a run is about to do, as it says before its first step."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from acdc.ir import exporters
from acdc.ir.errors import some
from acdc.passes.training.losses import Loss
from acdc.runtime.objectives import embeddings
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Examples
from acdc.runtime.training.memory import Estimate
from acdc.runtime.training.prepared import Prepared

_LONGEST_RUN, _LONGEST_EXAMPLE, _SEQUENCES, _CLASSES = 240, 900, 3, 12


@dataclass
class Plan:
    task: str
    loss: str
    rows: str
    trained: str
    rate: float
    columns: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    classes: str | None = None
    usual_rate: float | None = None
    """The default, where that is far below the rate that was given."""
    example: str | None = None
    """The first row. What the loss counts stands in double brackets."""
    provider: str | None = None
    """What a run beside the CPU has shown of a GPU."""
    memory: Estimate | None = None
    resumed_at: int | None = None

    def lines(self) -> dict[str, str]:
        used = ", ".join(role if role == n else f"{role}={n}" for role, n in self.columns.items())
        unused = f"; not used: {some(self.unused_columns, 12)}" * bool(self.unused_columns)
        found = {
            "Task": self.task,
            "Loss": self.loss,
            "Columns": used + unused,
            "Classes": self.classes,
            "Rows": self.rows,
            "Trained": self.trained,
            "Rate": f"{self.rate:g}"
            + (f", where acdc would take {usual:g}" if (usual := self.usual_rate) else ""),
            "Example": self.example,
            "Provider": self.provider,
            "Resumed": f"after step {self.resumed_at}" if self.resumed_at else None,
            "Memory": self.memory and str(self.memory),
        }
        return {title: text for title, text in found.items() if text}


def loss_of(objective: Objective, output: str) -> str:
    if (loss := objective.loss) is None:
        return f"the model's own, {output!r}"
    is_embedding = isinstance(loss, Loss) and objective.embeds
    pooling = f", by {embeddings.described(objective.spec)}" * is_embedding
    judged = exporters.SPAN_ENDS if output in exporters.SPAN_ENDS else [output]
    return f"{loss.name} on {' and '.join(map(repr, judged))}{pooling}"


def classes(objective: Objective, examples: Examples) -> str | None:
    """Lists the classes for the plan, with their numbers where the labels are numbers."""
    names, labels = objective.classes, examples.labels
    if len(names) < 2 or not labels.names or objective.embeds:
        return None
    if objective.head or not labels.are_numbers:
        return some(names, _CLASSES)
    listed = ", ".join(f"{number}={name}" for number, name in enumerate(names[:_CLASSES]))
    return f"the labels are numbers, and stand for {listed}{', ...' * (len(names) > _CLASSES)}"


def trained(prepared: Prepared, sizes: dict[str, int]) -> str:
    """Describes what is trained. `sizes` has the number of elements of each trained weight."""
    head, adapters = (
        sizes.keys() & names for names in (prepared.added.head, prepared.added.adapters)
    )
    others = len(sizes) - len(head) - len(adapters)
    parts = {
        "a new head": head,
        f"{len(adapters) // 2} adapters": adapters,
        f"{others} of the model's weights": others,
    }
    listed = " and ".join(text for text, count in parts.items() if count)
    return f"{listed}, {sum(sizes.values()):,} parameters"


def example(objective: Objective, examples: Examples) -> str | None:
    batch = objective.batch(examples, [0])
    label = objective.label(batch)
    if exporters.TOKENS not in batch:
        return None if label is None else f"the first row -> {label}"
    tokenizer, marks, texts = objective.request.tokenizer, objective.marks(batch), []
    for ids, mask in list(zip(batch[exporters.TOKENS], batch[exporters.MASK], strict=True)):
        texts.append(_marked(tokenizer, ids[mask > 0].tolist(), marks))
    shown = _shortened(" | ".join(texts[:_SEQUENCES]), _LONGEST_EXAMPLE)
    return re.sub("\n", r"\\n", shown if label is None else f"{shown} -> {label}")


def _marked(tokenizer: Any, ids: list[int], marks: dict[int, str]) -> str:
    """Decodes tokens, with the marked runs in brackets. Decoding whole prefixes keeps spaces."""
    parts, done = [], 0
    for (mark, _), run in groupby(range(len(ids)), lambda n: (marks.get(n), marks.get(n) and n)):
        whole = tokenizer.decode(ids[: max(run) + 1], clean_up_tokenization_spaces=False)
        text, done = _shortened(whole[done:], _LONGEST_RUN), len(whole)
        space = " " * text.startswith(" ")
        marked = f"{space}[[{text.removeprefix(' ')}{f': {mark}' * bool(mark)}]]"
        parts.append(text if mark is None else marked)
    return "".join(parts)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
