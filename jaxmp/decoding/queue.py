"""Many prompts through a batch of a fixed size, in which a finished row's place goes to the next prompt."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmp.decoding.decoder import Decoder, Rows
from jaxmp.decoding.loop import Progress
from jaxmp.decoding.packed import Span, can_be_packed, packs
from jaxmp.decoding.passes import Past
from jaxmp.decoding.prompt import Prompt
from jaxmp.decoding.results import Generated
from jaxmp.decoding.slots import CacheSize
from jaxmp.errors import whole_number
from jaxmp.sharding.padded import pad_ends

_BATCHES_REORDERED = 2  # prompts change places only among so many
_MOST_ROWS_READ = 8  # at once by a shard. Until they have a place, their KV cache takes memory beside the batch's.


class _Waiting(NamedTuple):
    """A prompt that has been read into `past`."""

    number: int
    past: Past
    place: int | Span  # a row of its own, or a part of a packed one


def continue_each(decoder: Decoder, prompts: Sequence[Prompt], batch_size: int) -> Iterator[dict[int, Generated]]:
    """Each of `prompts` has one row. Yields a few times a second, with the results since, by their prompts' indices."""
    if not prompts:
        return
    batch_size = min(whole_number("batch_size", batch_size), len(prompts))
    size = decoder.size_for(max(prompt.length for prompt in prompts))
    rows = _idle_rows(decoder, prompts, size, batch_size)
    waiting = _prefilled(decoder, prompts, size, batch_size)
    number_in: dict[int, int] = {}  # the prompt that each busy row has
    started = 0
    while number_in or started < len(prompts):
        idle = [row for row in range(batch_size) if row not in number_in]
        for row, new in zip(idle, waiting, strict=False):
            _admit(decoder, rows, row, prompts[new.number], new)
            number_in[row] = new.number
            started += 1
        decoder.advance(rows, until_a_row_ends=started < len(prompts))
        running = decoder.running(rows)
        ended = [row for row in number_in if not running[row]]
        yield {number_in.pop(row): decoder.results(rows, slice(row, row + 1)) for row in ended}


def _prefilled(decoder: Decoder, prompts: Sequence[Prompt], size: CacheSize, batch_size: int) -> Iterator[_Waiting]:
    """The prompts, each read when it is about to be needed. They are nearly in order, so that the answers are."""
    short = {number: prompt for number, prompt in enumerate(prompts) if can_be_packed(prompt, decoder.part)}
    others = {number: prompt for number, prompt in enumerate(prompts) if number not in short}
    kinds = _read_packed(decoder, short, batch_size), _read_padded(decoder, others, size, batch_size)
    return heapq.merge(*kinds, key=lambda waiting: waiting.number)


def _read_packed(decoder: Decoder, prompts: Mapping[int, Prompt], batch_size: int) -> Iterator[_Waiting]:
    shards = decoder.placement.ways("batch")
    for pack in packs(prompts, shards, decoder.part, lookahead=_BATCHES_REORDERED * batch_size):
        past = decoder.prefill_packed(pack.inputs)
        yield from (_Waiting(number, past, span) for number, span in pack.spans.items())


def _read_padded(
    decoder: Decoder, prompts: Mapping[int, Prompt], size: CacheSize, batch_size: int
) -> Iterator[_Waiting]:
    """Prompts of similar lengths are read together."""
    shards = decoder.placement.ways("batch")
    window = _BATCHES_REORDERED * batch_size
    numbers = list(prompts)
    for start in range(0, len(numbers), window):
        left = sorted(numbers[start : start + window], key=lambda number: -_tokens(prompts[number]))
        while left:
            # Each shard reads about as many tokens as a part of a long prompt has.
            rows_a_shard = min(decoder.part // _tokens(prompts[left[0]]), batch_size // shards, _MOST_ROWS_READ)
            count = shards * (1 << max(rows_a_shard.bit_length() - 1, 0))
            group, left = left[:count], left[count:]
            rows = decoder.prefill(Prompt.joined([prompts[number] for number in group]).with_rows(count), size)
            yield from (_Waiting(number, rows.past, row) for row, number in enumerate(group))


def _tokens(prompt: Prompt) -> int:
    return max(prompt.length, prompt.source_length)


def _idle_rows(decoder: Decoder, prompts: Sequence[Prompt], size: CacheSize, batch_size: int) -> Rows:
    """A batch in which each of the prompts would fit."""
    widest = max(prompts, key=lambda prompt: prompt.source_length).with_rows(decoder.rows_for(batch_size))
    progress = Progress.start(decoder.static, widest.visible(size.slots))
    progress.stopped[:] = True
    return Rows(size, decoder.enlarged(None, widest, size), widest.origin(size.prompt), progress)


def _admit(decoder: Decoder, rows: Rows, row: int, prompt: Prompt, new: _Waiting) -> None:
    def replaced(old: np.ndarray, one: np.ndarray) -> np.ndarray:
        changed = np.array(old)  # a program may still be reading `old`
        changed[row] = pad_ends(np.asarray(one[0]), old.shape[1:])
        return changed

    programs = decoder.programs
    put = programs.unpack_into_row if isinstance(new.place, Span) else programs.replace_row
    rows.past = put(decoder.placement, rows.past, row, new.past, new.place)
    rows.origin = jax.tree.map(replaced, rows.origin, prompt.origin(rows.size.prompt))
    progress = Progress.start(decoder.static, prompt.visible(rows.size.slots))
    rows.progress = jax.tree.map(replaced, rows.progress, progress)
