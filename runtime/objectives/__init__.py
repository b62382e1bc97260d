"""What a model can learn from a file, and the choice among that by the model and the columns."""

from acdc.ir import exporters
from acdc.ir.errors import Error, some
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.distillation import Distillation
from acdc.runtime.objectives.given import Given
from acdc.runtime.objectives.labelled import Labelled
from acdc.runtime.objectives.next_token import NextToken
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.objectives.pairs import Pairs
from acdc.runtime.objectives.reranking import Reranking
from acdc.runtime.objectives.scored_pairs import ScoredPairs
from acdc.runtime.objectives.several_labels import SeveralLabels
from acdc.runtime.objectives.spans import Spans
from acdc.runtime.objectives.tags import Tags
from acdc.runtime.objectives.task_spec import TaskSpec
from acdc.runtime.objectives.translation import Translation
from acdc.runtime.readers import DataKind, DataPaths, Examples
from acdc.runtime.readers.columns import Table

OBJECTIVES: list[type[Objective]] = [
    *(NextToken, Translation, Spans, Tags, Reranking),
    *(ScoredPairs, Pairs, SeveralLabels, Labelled),
]
"""The objectives in order. The first that suits the model and fits the columns is taken."""


def choose(spec: TaskSpec, paths: DataPaths | None) -> Objective:
    """Chooses the objective. `paths` are those of a table, a text or images; arrays have none."""
    if spec.teacher is not None:
        return Distillation(spec)
    if paths is None:
        return Given(spec)
    if not spec.request.takes_tokens or paths.kind == DataKind.IMAGES:
        _refuse_sound(spec, paths)
        return Labelled(spec)
    suited = [one for one in (kind(spec) for kind in OBJECTIVES) if one.suits()]
    if paths.kind == DataKind.TEXT:
        return suited[0] if suited else Labelled(spec)
    table = Table(paths, spec.reading.columns)
    if {"chosen", "rejected"} <= table.first.keys() and not table.is_given("completion"):
        raise Error(
            "it holds preferences, and acdc has no loss of its own for those. samples/dpo.py "
            "trains on them. To learn the chosen replies alone, give --column completion=chosen "
            "--column ignore=rejected."
        )
    if (found := next((one for one in suited if one.fits(table)), None)) is None:
        raise _misfit(spec, suited, table)
    return found


def read(objective: Objective, paths: DataPaths) -> Examples:
    if not (examples := objective.read(paths)).rows:
        use = " to learn from" * objective.request.needs_labels
        raise Error(" ".join([f"it has no rows{use}.", *examples.warnings()]))
    return examples


def _misfit(spec: TaskSpec, suited: list[Objective], table: Table) -> Error:
    kind = "to get a new head" if spec.head else spec.model.kind.value
    needs = "; or ".join(dict.fromkeys(one.needs for one in suited))
    learns = f"which learns from {needs}" if suited else "for which acdc has no objective"
    could_classify = table.has("label") or table.has("tokens", "tags")
    takes_head = spec.model.kind not in (Kind.TRANSLATOR, Kind.SPANS) and not spec.head
    hint = " Give --head auto to predict its labels." * (could_classify and takes_head)
    return Error(
        f"the model is {kind}, {learns}. The first line names {some(table.first, 12)}."
        f"{' --column ROLE=NAME gives a column its role.' * bool(suited)}{hint}"
    )


def _refuse_sound(spec: TaskSpec, paths: DataPaths) -> None:
    sounds = spec.model.inputs.keys() & exporters.SOUNDS
    if sounds and (paths.kind == DataKind.IMAGES or not sounds <= Table(paths, {}).first.keys()):
        raise Error(
            "the model listens to sound, and acdc reads no audio files. samples/whisper.py and "
            "samples/ctc.py train on them."
        )
