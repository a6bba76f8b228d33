"""In the queue, each prompt gets the answer that it would get alone."""

import numpy as np
import pytest

import jaxmp
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.queue import continue_each
from jaxmp.options.decoding import DecodingOptions
from tests.decoding.models import CONFIGS
from tests.helpers import TINY_LLAMA, assert_close, random_ids, tiny
from tests.marks import first_is_quick

PROMPTS = [random_ids((1, length), seed=length) for length in (3, 40, 9, 1, 33, 6, 12)]
OFTEN = {"max_new_tokens": 12, "eos_token_id": list(range(0, 251, 9))}  # so that the rows end at different steps


def queued(model, options, batch_size):
    decoder = Decoder(model, DecodingOptions(**options), rows_alone=True)
    prompts = [decoder.read({"input_ids": ids}) for ids in PROMPTS]
    return decoder, continue_each(decoder, prompts, batch_size)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    first_is_quick(
        ("llama", "2x3", {"do_sample": True, "seed": 5, "repetition_penalty": 1.5}),
        ("windowed", "1x1", {"min_new_tokens": 3, "no_repeat_ngram_size": 2}),
        ("chunked", "2x3", {"num_beams": 2}),
        ("t5", "2x3", {"num_beams": 2}),
        ("glm", "1x1", {"num_beams": 2}),
    ),
    ids=str,
)
def test_each_answer_is_that_of_its_prompt_alone(name, shape, options):
    options = OFTEN | options
    _, queue = queued(tiny(CONFIGS[name], shape), options, batch_size=3)
    assert_as_alone(queue, tiny(CONFIGS[name]), options)


def test_short_prompts_are_packed_into_passes_of_one_shape_and_long_ones_are_not(monkeypatch):
    monkeypatch.setattr("jaxmp.decoding.decoder.CPU_PART", 24)
    monkeypatch.setattr("jaxmp.decoding.decoder.GPU_PART", 24)
    decoder, queue = queued(tiny(TINY_LLAMA), OFTEN, batch_size=3)
    prefill_packed = decoder.prefill_packed
    tokens_by_segment = []

    def counted(inputs):
        tokens_by_segment.append(np.bincount(inputs.mask.segments[0]).tolist())
        return prefill_packed(inputs)

    monkeypatch.setattr(decoder, "prefill_packed", counted)
    assert_as_alone(queue, tiny(TINY_LLAMA), OFTEN)
    assert tokens_by_segment == [[3, 9, 1, 6, 5], [12, 12]]  # the last of each is padding


@pytest.mark.slow
def test_every_packed_prompt_sees_a_tuned_prefix():
    model = jaxmp.add_prefix(tiny(TINY_LLAMA), 3)
    _, queue = queued(model, OFTEN, batch_size=3)
    assert_as_alone(queue, model, OFTEN)


def assert_as_alone(queue, model, options):
    found = [item for ended in queue for item in ended.items()]
    assert sorted(number for number, _ in found) == list(range(len(PROMPTS)))
    for number, out in found:
        alone = jaxmp.generate(model, PROMPTS[number], **options)
        assert out.ids.tolist() == alone.ids.tolist() and out.lengths == alone.lengths
        assert_close(out.scores, alone.scores)


def test_no_row_is_idle_while_a_prompt_waits(monkeypatch):
    decoder, queue = queued(tiny(TINY_LLAMA), OFTEN, batch_size=3)
    advance = decoder.advance
    steps = []

    def counted(rows, **options):
        before = rows.progress.made
        advance(rows, **options)
        steps.append((rows.progress.made - before).max())

    monkeypatch.setattr(decoder, "advance", counted)
    lengths = {number: min(out.lengths[0] + 1, 12) for ended in queue for number, out in ended.items()}
    assert len(set(lengths.values())) > 2
    busy_until = np.zeros(3, int)
    for number in range(len(PROMPTS)):
        busy_until[busy_until.argmin()] += lengths[number]
    assert sum(steps) == busy_until.max()
