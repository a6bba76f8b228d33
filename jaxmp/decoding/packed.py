"""Short prompts laid end to end, so that one program reads all lengths, with almost no padding."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmp.decoding.prompt import Prompt, bucket
from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.inputs import Inputs


class Span(NamedTuple):
    """Where a prompt lies among the packed rows."""

    row: int
    start: int
    length: int


class Pack(NamedTuple):
    inputs: Inputs
    spans: dict[int, Span]  # by the prompts' numbers


def can_be_packed(prompt: Prompt, widest: int) -> bool:
    """For a prompt of one row. One that takes over half a packed row could leave more padding than it has alone."""
    if not prompt.can_be_cut or prompt.inputs.ids is None:
        return False
    length = _length(prompt)
    return length <= widest // 2 and bool(prompt.visible(prompt.length)[0, :length].all())


def packs(prompts: Mapping[int, Prompt], rows: int, widest: int, lookahead: int) -> Iterator[Pack]:
    """Packs of one shape. Each prompt goes to the first row with room, and overtakes fewer than `lookahead` others."""
    lengths = {number: _length(prompt) for number, prompt in prompts.items()}
    width = min(bucket(max([math.ceil(sum(lengths.values()) / rows), *lengths.values()])), widest)
    coming = iter(prompts)
    near = list(itertools.islice(coming, lookahead))
    while near:
        used = [0] * rows
        spans = {}
        for number in near:
            row = next((row for row in range(rows) if used[row] + lengths[number] <= width), None)
            if row is not None:
                spans[number] = Span(row, used[row], lengths[number])
                used[row] += lengths[number]
        yield Pack(_inputs([prompts[number] for number in spans], list(spans.values()), rows, width), spans)
        near = [number for number in near if number not in spans] + list(itertools.islice(coming, len(spans)))


def _length(prompt: Prompt) -> int:
    return int(prompt.last[0]) + 1


def _inputs(prompts: Sequence[Prompt], spans: Sequence[Span], rows: int, width: int) -> Inputs:
    """Each prompt is a segment, and so is the padding at the end of a row."""
    ids = np.zeros((rows, width), np.int32)
    positions = np.zeros((rows, *prompts[0].inputs.positions.shape[1:-1], width), np.int32)
    segments = np.full((rows, width), len(prompts), np.int32)
    for segment, (prompt, span) in enumerate(zip(prompts, spans, strict=True)):
        assert prompt.inputs.ids is not None
        columns = slice(span.start, span.start + span.length)
        ids[span.row, columns] = prompt.inputs.ids[0, : span.length]
        positions[span.row, ..., columns] = prompt.inputs.positions[0, ..., : span.length]
        segments[span.row, columns] = segment
    return Inputs(ids=ids, mask=Mask(causal=True, segments=segments), positions=positions)
