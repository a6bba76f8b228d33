"""The data set of the seq2seq task."""

import copy
from collections.abc import Sequence

import numpy as np

from jaxmp.data.examples import Draw, Examples, Extent, digest
from jaxmp.data.padding import Arrays
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.messages import text_of
from jaxmp.data.unknowns import Unknowns
from jaxmp.models.base import Model
from jaxmp.tasks.pairs import PairLayout
from jaxmp.tasks.seq2seq.encoding import EncodedRecord, Lengths
from jaxmp.tasks.seq2seq.layouts import Record


class Pairs(Examples):
    """Its length counts the pairs to train on, and `count` the records that they come from."""

    def __init__(
        self,
        model: Model,
        records: Sequence[Record],
        encoded: list[EncodedRecord],
        lengths: Lengths,
        mask_padding: bool,
    ) -> None:
        self.records = records
        self.max_new_tokens = lengths.generated
        self._encoded = encoded
        self._length = sum(len(record.pairs) for record in encoded)

        # GLM's own code pads each context to the full length, and attends to that padding.
        attends_to_padding = model.text_format.answers_in_blank and not mask_padding
        self._context_width = lengths.source if attends_to_padding else None
        self.packs = not attends_to_padding
        self.trained = PairLayout(model, [pair for record in encoded for pair in record.pairs], self._context_width)
        self.asked = PairLayout(model, [record.prompt for record in encoded], self._context_width)

    @property
    def truncated_sources(self) -> int:
        return sum(record.source_truncated for record in self._encoded)

    @property
    def truncated_targets(self) -> int:
        return sum(record.target_truncated for record in self._encoded)

    @property
    def without_target(self) -> int:
        """The records that teach nothing, or only to stop."""
        return sum(
            not encoded.pairs or (record.chat is None and not record.target.strip())
            for record, encoded in zip(self.records, self._encoded, strict=True)
        )

    def unknowns(self, tokenizer: Tokenizer) -> Unknowns:
        unknowns = Unknowns(tokenizer)
        for record, encoded in zip(self.records, self._encoded, strict=True):
            ids = [token for pair in encoded.pairs for token in (*pair.context, *pair.answer)]
            turns = map(text_of, record.chat.messages) if record.chat else ()
            unknowns.add(ids, [*record.values.values(), record.target, *turns])
        return unknowns

    def __len__(self) -> int:
        return self._length

    def count(self) -> int:
        return len(self.records)

    def first(self, count: int) -> "Pairs":
        part = copy.copy(self)  # with the same widths, so that it needs no further compilations
        part.records = self.records[:count]
        part._encoded = self._encoded[:count]
        part._length = sum(len(record.pairs) for record in part._encoded)
        return part

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> Arrays:
        return self.trained.training(indices.tolist(), rows.tolist())

    def extents(self, indices: np.ndarray) -> list[Extent]:
        return self.trained.extents(indices.tolist())

    def with_widths(self, widths: Sequence[int]) -> "Pairs":
        examples = copy.copy(self)
        examples.trained = self.trained.with_widths(*widths)
        return examples

    def fingerprint(self) -> str:
        return digest(self._context_width, *((pair.context, pair.answer) for pair in self.trained.pairs[: len(self)]))

    def further_facts(self) -> dict[str, object]:
        return {"trained_tokens": digest(*(pair.learned for pair in self.trained.pairs[: len(self)]))}
