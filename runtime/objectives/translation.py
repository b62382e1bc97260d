"""A text for each text, for an encoder and its decoder."""

from acdc.ir.exporters import TOKENS
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives import prompts
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import Tokens


class Translation(Objective):
    task = "write a text for a text"
    needs = "prompt and completion"
    kinds = (Kind.TRANSLATOR,)
    optional = prompts.MATERIAL
    batch_size = 8

    def take(self, table: Table) -> None:
        prompts.take(table)

    def minds(self, row: Row, column: str) -> bool:
        return super().minds(row, column) and not prompts.is_approval(row, column)

    def read_row(self, tokens: Tokens, row: Row) -> None:
        wanted = tokens.encoded(row.text("completion"), is_target=True)[TOKENS]
        tokens.add([tokens.encoded(prompts.of(row)) | {TARGET: wanted}], row)

    def label(self, batch: Arrays) -> str:
        wanted = batch[TARGET][0]
        return f"[[{self.request.tokenizer.decode(wanted[wanted >= 0])}]]"
