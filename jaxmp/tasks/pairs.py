"""Batches of contexts and their answers. The model's text format makes the arrays, at widths that are chosen here."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from jaxmp.data.examples import Extent
from jaxmp.data.padding import IGNORED, Arrays, Widths, padded
from jaxmp.models.base import Model
from jaxmp.models.text_format import Pair


class PairLayout:
    """Makes batches of some of `pairs`.

    A process asks only for its own `rows` of the batch of the pairs `indices`, but pads them as the whole batch needs.
    With `context_width`, every context is padded to that width before its answer starts, as in GLM's own code.
    """

    def __init__(self, model: Model, pairs: Sequence[Pair], context_width: int | None = None) -> None:
        self.pairs = pairs
        self._model = model
        self._format = model.text_format
        self._context_width = context_width

    def training(self, indices: Sequence[int], rows: Sequence[int]) -> Arrays:
        """The model's inputs and `labels`."""
        pairs = [self.pairs[indices[row]] for row in rows]
        labels = [[IGNORED] * self.answer_start(pair) + _labels(pair) for pair in pairs]
        return self.inputs(indices, rows) | {"labels": padded(labels, self._row_width(indices), IGNORED)}

    def inputs(self, indices: Sequence[int], rows: Sequence[int]) -> Arrays:
        """The model's inputs, for the contexts and their answers."""
        pairs = [self.pairs[indices[row]] for row in rows]
        starts = [self.answer_start(pair) for pair in pairs]
        inputs = self._format.answer_inputs(self._model.config, pairs, starts, self._row_width(indices))
        if self._format.encoder_decoder:
            return self.context_inputs(indices, rows) | inputs
        return inputs

    def context_inputs(self, indices: Sequence[int], rows: Sequence[int]) -> Arrays:
        """The model's inputs, for the contexts alone."""
        contexts = [self.pairs[indices[row]].context for row in rows]
        return self._format.context_inputs(self._model.tokenizer, contexts, self.context_extent(indices).width)

    def prompts(self, indices: Sequence[int]) -> Arrays:
        """The inputs of `generate`."""
        pairs = [self.pairs[index] for index in indices]
        starts = [self.answer_start(pair) for pair in pairs]
        width = self._context_width or self.context_extent(indices).width
        return self._format.generation_inputs(self._model.config, pairs, starts, width)

    def extents(self, indices: Sequence[int]) -> list[Extent]:
        """How much is real of the rows that `inputs` makes."""
        contexts = self.context_extent(indices)
        answers = np.array([len(self.pairs[index].answer) for index in indices])
        if self._format.encoder_decoder:
            return [Extent(answers, self._row_width(indices)), contexts]
        min_width = 0 if self._context_width is None else self._context_width + int(answers.max())
        return [Extent(contexts.lengths + answers, self._row_width(indices), min_width)]

    def with_widths(self, row_width: int | None = None, context_width: int | None = None) -> "PairLayout":
        """A copy that pads all rows with answers to `row_width`, and all contexts alone to `context_width`."""
        layout = copy.copy(self)
        if row_width is not None:
            layout._row_widths = Widths([row_width], row_width)
        if context_width is not None:
            layout._context_widths = Widths([context_width], context_width)
        return layout

    def context_extent(self, indices: Sequence[int]) -> Extent:
        """How much is real of the rows that `context_inputs` makes."""
        lengths = [len(self.pairs[index].context) for index in indices]
        return Extent(np.array(lengths), self._context_widths.fit(lengths))

    def answer_start(self, pair: Pair) -> int:
        """Where the answer starts among the labels."""
        if self._format.encoder_decoder:
            return 0
        return self._context_width or len(pair.context)

    def _row_length(self, pair: Pair) -> int:
        return self.answer_start(pair) + len(pair.answer)

    def _row_width(self, indices: Sequence[int]) -> int:
        """The width of the rows that hold the answers."""
        return self._row_widths.fit([self._row_length(self.pairs[index]) for index in indices])

    @functools.cached_property
    def _context_widths(self) -> Widths:
        return Widths([len(pair.context) for pair in self.pairs], self._model.position_limit)

    @functools.cached_property
    def _row_widths(self) -> Widths:
        lengths = [self._row_length(pair) for pair in self.pairs]
        if self._format.encoder_decoder:  # one width, or each would be compiled with each of the encoder's
            return Widths(lengths, quantiles=())
        return Widths(lengths, self._model.position_limit)


def _labels(pair: Pair) -> list[int]:
    if not pair.learned:
        return list(pair.answer)
    return [token if learned else IGNORED for token, learned in zip(pair.answer, pair.learned, strict=True)]
