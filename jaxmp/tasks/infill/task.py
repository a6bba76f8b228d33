"""GLM's pre-training: filling in short spans, sentences, or one long span."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmp.data.padding import IGNORED, Arrays, padded
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.tasks.base import check_length, need_tokenizer
from jaxmp.tasks.infill.options import InfillOptions
from jaxmp.tasks.infill.spans import Span, long_span, sentence_spans, short_spans
from jaxmp.tasks.pretraining import Pretraining, Window


@dataclass(frozen=True, kw_only=True)
class Infill(InfillOptions, Pretraining):
    """Each batch has one objective: short spans with the chance `short_share`, whole sentences with
    `sentence_share`, and otherwise one long span, of at least `min_long_span` of the text.

    Short spans and sentences cover at least `mask_ratio` of the text.
    """

    name = "infill"

    def frame(self, model: Model) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (), (model.tokenizer.specials.roles["eos"],)

    def windows(self, model: Model) -> tuple[int, int]:
        if Infill.name not in model.text_format.objectives or "sop" not in need_tokenizer(model).specials.roles:
            raise JaxmpError(
                "infill trains a GLM, with a tokenizer of the glm family. For other models use lm or span."
            )
        check_length(model, self.seq_length, least=8)
        # A blank adds two tokens, its mask and its start. This leaves room for blanks of two tokens on average.
        return int((self.seq_length - 3) / (1 + self.mask_ratio)), 0

    def example(self, model: Model, window: Window) -> Arrays:
        roles = model.tokenizer.specials.roles
        ids = np.concatenate([[roles["cls"]], window.ids])
        spans, role = self._draw_spans(model, ids, window)
        mask = roles["mask"] if roles[role] is None else roles[role]
        open_ended = role == "gmask" and spans[0].stop == len(ids)  # the text goes on after the window
        eop = None if open_ended else model.config.eos_token_id[0]
        return fill_in(ids, spans, mask, roles["sop"], eop, self.seq_length)

    def _draw_spans(self, model: Model, ids: np.ndarray, window: Window) -> tuple[list[Span], str]:
        """The spans to hide, and the role of the mask token that stands for them."""
        objective = window.batch_rng.random()
        if objective >= self.short_share + self.sentence_share:
            several_documents = bool(window.documents[-1])
            return [long_span(len(ids), self.min_long_span, several_documents, window.rng)], "gmask"

        # No blank covers [CLS], an end of text or the last token.
        maskable = ids != model.tokenizer.specials.roles["eos"]
        maskable[[0, -1]] = False
        tokens_to_hide = math.ceil(self.mask_ratio * len(ids))
        max_spans = (self.seq_length - len(ids)) // 2
        if objective >= self.short_share:
            sentences = sentence_spans(model.tokenizer, ids, maskable, tokens_to_hide, max_spans, window.rng)
            if sentences:
                return sentences, "smask"
        return short_spans(maskable, tokens_to_hide, max_spans, window.rng), "mask"


def fill_in(
    ids: np.ndarray, spans: Sequence[tuple[int, int]], mask: int, sop: int, eop: int | None, width: int
) -> Arrays:
    """An example: the text with a mask for each span, and then the spans in their given order.

    Each span starts with `sop`, and ends with `eop` if that is given.
    """
    tokens = []
    mask_positions = {}  # by the start of the span
    copied = 0
    for start, stop in sorted(spans):
        tokens += ids[copied:start].tolist()
        mask_positions[start] = len(tokens)
        tokens.append(mask)
        copied = stop
    tokens += ids[copied:].tolist()

    prefix_length = len(tokens)
    labels = [IGNORED] * prefix_length
    positions = list(range(prefix_length))
    block_positions = [0] * prefix_length
    for start, stop in spans:
        answer = ids[start:stop].tolist()
        if eop is not None:
            answer.append(eop)
        tokens += [sop, *answer[:-1]]
        labels += answer
        positions += [mask_positions[start]] * len(answer)
        block_positions += range(1, len(answer) + 1)
    return {
        "input_ids": padded([tokens], width)[0],
        "labels": padded([labels], width, IGNORED)[0],
        "position_ids": padded([positions, block_positions], width),
        "prefix_length": np.array(prefix_length),
    }
