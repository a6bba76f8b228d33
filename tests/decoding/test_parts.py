"""Long prompts are read in parts, and a conversation reads only what is new."""

import numpy as np
import pytest

import jaxmp
from jaxmp import nn
from jaxmp.decoding import conversation, decoder
from jaxmp.decoding.conversation import Conversation
from jaxmp.options.decoding import DecodingOptions
from tests.decoding.models import CONFIGS, plain_log_probabilities
from tests.helpers import TINY_LLAMA, assert_close, random_ids, texts, tiny
from tests.marks import first_is_quick

PART = 8


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass over a prompt."""
    monkeypatch.setattr(decoder, "CPU_PART", PART)
    monkeypatch.setattr(decoder, "GPU_PART", PART)
    lengths = []
    programs_for = decoder.programs_for

    class Counted:
        def __init__(self, program, position):
            self.program, self.position, self.trace = program, position, program.trace

        def __call__(self, *arguments):
            lengths.append(arguments[self.position].shape[1])
            return self.program(*arguments)

    def counted(placement, *_):
        programs = programs_for(placement)
        return programs._replace(prefill=Counted(programs.prefill, 3), prefill_more=Counted(programs.prefill_more, 4))

    monkeypatch.setattr(decoder, "programs_for", counted)
    return lengths


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    first_is_quick(
        ("windowed", "1x1", {"num_beams": 2}),
        ("windowed", "context=2,model=3", {}),
        ("chunked", "expert=3,data=2", {"num_beams": 2}),
        ("llama", "stage=2,model=2", {}),
    ),
    ids=str,
)
def test_a_prompt_in_parts_gives_the_scores_of_a_plain_call(name, shape, options, passes):
    ids = random_ids((3, 30))
    mask = (np.arange(30) >= [[0], [11], [0]]) & (np.arange(30) < [[30], [27], [3]])
    options = {"max_new_tokens": 9, "eos_token_id": [], "length_penalty": 0.0, **options}
    out = jaxmp.generate(tiny(CONFIGS[name], shape), ids, attention_mask=mask, **options)
    assert passes == [PART] * 4
    for row, keep, new, score in zip(ids, mask, out.ids, out.scores, strict=True):
        plain = plain_log_probabilities(tiny(CONFIGS[name]), row[keep], new)
        assert_close(score, plain[range(9), new].sum())
        assert "num_beams" in options or new.tolist() == plain.argmax(-1).tolist()


@pytest.mark.slow
def test_a_prompt_whose_tokens_depend_on_later_ones_is_read_whole(passes):
    dynamic = TINY_LLAMA.replace(rope_scaling=nn.RopeScaling(kind="dynamic", factor=2.0, original_max_positions=8))
    jaxmp.generate(tiny(dynamic), random_ids((1, 20)), max_new_tokens=1)
    jaxmp.generate(tiny(CONFIGS["glm"]), random_ids((1, 20)), prefix_length=19, max_new_tokens=1)
    assert passes == [32, 32]


@pytest.mark.parametrize(("name", "shape"), first_is_quick(("windowed", "1x1"), ("llama", "2x3")))
def test_a_conversation_reads_only_what_is_new(name, shape, passes, monkeypatch):
    monkeypatch.setattr(conversation, "_SMALLEST_CACHE", 32)
    talk = Conversation(tiny(CONFIGS[name], shape), DecodingOptions(max_new_tokens=6, eos_token_id=[]))

    def turn(ids, reused):
        passes.clear()
        answer = list(talk.reply(ids))
        assert answer == plain_log_probabilities(tiny(CONFIGS[name]), ids, answer).argmax(-1).tolist()
        assert len(answer) == 6 and talk.reused == reused and len(passes) == -((reused - len(ids)) // PART)
        return ids + answer

    more = random_ids(20).tolist()
    text = turn(more[:5], reused=0)
    text = turn(text + more[:10], reused=11)
    text = turn(text + more[:12], reused=27)  # the cache grows
    text = turn([*text[:-4], 1, 2], reused=41)  # a template has rewritten the last answer
    # A window's ring has lost what these earlier tokens saw.
    text = turn([*text[:20], 1], reused=0 if name == "windowed" else 20)

    interrupted = talk.reply(text)
    next(interrupted)
    interrupted.close()
    turn(text, reused=0)


@pytest.mark.slow
def test_each_turn_samples_with_a_seed_of_its_own():
    options = {"do_sample": True, "max_new_tokens": 6}
    talk = Conversation(tiny(TINY_LLAMA), DecodingOptions(**options, seed=3))
    for seed in (3, 4):
        assert [list(talk.reply([5, 6]))] == texts(jaxmp.generate(tiny(TINY_LLAMA), [[5, 6]], **options, seed=seed))
