"""`stream`, and stop strings."""

import re

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.decoding.stops import StopStrings
from tests.helpers import TINY_LLAMA, TINY_T5, assert_close, chat_tokenizer, random_ids, shared_case, texts, tiny
from tests.marks import first_is_quick

IDS = random_ids((3, 5))


@pytest.mark.parametrize(
    ("config", "shape", "options"),
    first_is_quick(
        (TINY_LLAMA, "1x1", {}),
        (TINY_LLAMA, "2x3", {"do_sample": True, "num_return_sequences": 2, "min_p": 0.05}),
        (TINY_T5, "1x5", {"do_sample": True}),
    ),
)
def test_the_arrays_join_up_to_the_ids_of_generate(config, shape, options):
    options = {"max_new_tokens": 30, "eos_token_id": list(range(0, 251, 3)), **options}
    wanted = jaxmp.generate(tiny(config), IDS, **options)
    parts = list(jaxmp.stream(tiny(config, shape), IDS, **options))
    assert np.concatenate(parts, 1).tolist() == wanted.ids.tolist()
    steps = wanted.lengths.max() + 1
    assert [part.shape[1] for part in parts] == [1] * steps + [30 - steps]


def test_streams_of_one_model_do_not_disturb_each_other():
    model = tiny(TINY_LLAMA)
    first, second = (jaxmp.stream(model, ids, max_new_tokens=4, eos_token_id=[]) for ids in (IDS, IDS[::-1]))
    for one, other in zip(first, second, strict=True):
        assert one.tolist() == other[::-1].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "stream takes no beams"),
        ({"max_new_token": 2}, "Did you mean 'max_new_tokens'"),
        ({"stop_strings": ["a"]}, "needs model.tokenizer"),
        ({"stop_strings": [""]}, "none empty"),
        ({"stop_strings": 5}, "a string or a list of strings"),
        ({"min_p": 0.1}, "min_p would have no effect without sampling"),
        ({"min_p": 2, "do_sample": True}, "min_p must be a number above 0 and at most 1"),
    ],
)
def test_mistakes_are_raised_by_the_call_itself(options, message):
    with pytest.raises(JaxmpError, match=message):
        jaxmp.stream(tiny(TINY_LLAMA), IDS, **options)


def test_a_row_ends_with_the_token_that_completes_a_stop_string():
    model = shared_case("llama3-meta-mp2")
    decode = model.tokenizer.decode
    options = {"max_new_tokens": 12, "eos_token_id": []}
    free = jaxmp.generate(model, IDS, **options).ids
    stop = decode(free[0, :5].tolist())[-4:]

    def length(ids):
        return next((count for count in range(1, 12) if stop in decode(ids[:count].tolist())), 12)

    out = jaxmp.generate(model, IDS, stop_strings=["never said", stop], **options)
    assert out.lengths.tolist() == list(map(length, free)) and out.lengths.min() <= 5 and out.lengths.max() == 12
    for row, count in enumerate(out.lengths):
        assert out.ids[row, :count].tolist() == free[row, :count].tolist()
        assert_close(out.scores[row], jaxmp.generate(model, IDS, max_new_tokens=count, eos_token_id=[]).scores[row])
    assert np.concatenate(list(jaxmp.stream(model, IDS, stop_strings=stop, **options)), 1).tolist() == out.ids.tolist()
    with pytest.raises(JaxmpError, match="Beam search takes no stop_strings"):
        jaxmp.generate(model, IDS, stop_strings=stop, num_beams=2)


@pytest.mark.parametrize("stop", ["cat sl", "t", " the", "猫", "é.", "<|start|>"])
def test_stop_strings_are_found_across_tokens_and_within_them(stop, tmp_path):
    tokenizer = jaxmp.load_tokenizer(chat_tokenizer(tmp_path, ""))
    ids = tokenizer.encode("The cat slept in the 猫 café.<|start|> The cat slept")
    counts = [tokenizer.decode(ids[:end]).count(stop) for end in range(len(ids) + 1)]
    found = [StopStrings(tokenizer, (stop,))._is_completed(ids[:end]) for end in range(1, len(ids) + 1)]
    assert found == (np.diff(counts) > 0).tolist() and any(found)


@pytest.mark.slow
def test_stop_strings_and_min_p_mean_what_they_do_in_transformers(tmp_path):
    oracles = pytest.importorskip("tests.oracles")
    transformers, torch = oracles.transformers, oracles.torch
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = oracles.randomised(transformers.LlamaConfig(vocab_size=330, **sizes))
    theirs.save_pretrained(chat_tokenizer(tmp_path, ""))
    ours, tokenizer = jaxmp.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)

    free = jaxmp.generate(ours, IDS[:1], max_new_tokens=24, eos_token_id=[]).ids[0]
    stops = re.findall("[a-z]{2}", tokenizer.decode(free[2:]))[:3]
    assert stops
    for stop in stops:
        wanted = theirs.generate(torch.tensor(IDS[:1]), max_new_tokens=24, stop_strings=stop, tokenizer=tokenizer)
        assert texts(jaxmp.generate(ours, IDS[:1], max_new_tokens=24, stop_strings=stop)) == wanted[:, 5:].tolist()

    options = {"do_sample": True, "temperature": 0.5, "top_k": 0, "min_p": 0.4, "max_new_tokens": 1}
    scores = theirs.generate(torch.tensor(IDS[:1]), **options, output_scores=True, return_dict_in_generate=True).scores
    drawn = jaxmp.generate(ours, IDS[:1], **options, num_return_sequences=500).ids
    assert np.unique(drawn).tolist() == np.flatnonzero(scores[0][0].isfinite()).tolist()
