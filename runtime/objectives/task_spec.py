"""What an objective is told: the model, and the flags that bear on its task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from acdc.passes.training.losses import Asked
from acdc.runtime.folders.description import Description
from acdc.runtime.readers import Request


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read the data."""

    processor: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    max_length: int | None = None


@dataclass(frozen=True)
class TaskSpec:
    model: Description
    reading: Reading
    loss: Asked = field(default_factory=Asked)
    head: int | str | None = None
    """A number of classes, or "auto" for those of the data."""
    pooling: str | None = None
    teacher: Description | None = None

    @cached_property
    def request(self) -> Request:
        model, reading = self.model, self.reading
        return Request(
            inputs=model.inputs,
            processor=reading.processor or str(model.folder.root if model.folder else "."),
            config=lambda: model.config,
            columns=reading.columns,
            max_length=reading.max_length,
        )

    @property
    def declared_pooling(self) -> str | None:
        sentences = self.model.sentences
        return self.pooling or (sentences.pooling if sentences else None)

    def prepared(self, text: str, use: str = "") -> str:
        """The text as the model's folder wants it given, as a `query`, a `document` or neither."""
        sentences = self.model.sentences
        return sentences.prepared(text, use) if sentences and not self.head else text
