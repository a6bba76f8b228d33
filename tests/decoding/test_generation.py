"""Decoding, apart from the comparisons with other code in test_reference and test_transformers."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from jaxmp.decoding.prompt import bucket
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    assert_close,
    compilations,
    load_case,
    random_ids,
    shared_case,
    texts,
    tiny,
)
from tests.marks import first_is_quick

PROMPT = random_ids((1, 5))


def padded(rows, side):
    width = max(map(len, rows))
    ids = np.array([np.pad(row, (width - len(row), 0) if side == "left" else (0, width - len(row))) for row in rows])
    return {"input_ids": ids, "attention_mask": ids != 0}


@pytest.mark.parametrize(
    "options", first_is_quick({"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}, {}), ids=str
)
@pytest.mark.parametrize("case", first_is_quick("glm-mp1", "llama2-meta-mp2"))
def test_each_padded_row_equals_its_prompt_alone(case, options):
    rows = [random_ids(length, seed=length).tolist() for length in (3, 9, 6)]
    if case == "glm-mp1":
        rows = [[354, *row[:2], 355, *row[2:], 352, 358] for row in rows]
    alone = [jaxmp.generate(shared_case(case), [row], max_new_tokens=10, **options) for row in rows]
    for side in ("left", "right"):
        out = jaxmp.generate(shared_case(case, "2x3"), **padded(rows, side), max_new_tokens=10, **options)
        assert texts(out) == [texts(one)[0] for one in alone]
        assert_close(out.scores, [one.scores[0] for one in alone])


@pytest.mark.slow
def test_a_full_mask_or_embeddings_give_the_same_text():
    model = tiny(TINY_LLAMA)
    plain = jaxmp.generate(model, PROMPT).ids.tolist()
    assert jaxmp.generate(model, PROMPT, attention_mask=np.tri(5)[None, None]).ids.tolist() == plain
    assert jaxmp.generate(model, inputs_embeds=model.embedding(PROMPT)).ids.tolist() == plain


def test_sampling_at_temperature_0_is_greedy():
    model = tiny(TINY_LLAMA)
    cold = jaxmp.generate(model, PROMPT, do_sample=True, temperature=0, top_p=0.9)
    assert cold.ids.tolist() == jaxmp.generate(model, PROMPT).ids.tolist()


def test_new_prompts_and_numbers_do_not_recompile():
    model = tiny(TINY_LLAMA)
    jaxmp.generate(model, PROMPT)
    other = tiny(TINY_LLAMA)
    with compilations() as compiled:
        for length in (1, 17, 32):
            out = jaxmp.generate(other, random_ids((1, length)), max_new_tokens=length, min_new_tokens=1)
            assert out.ids.shape == (1, length)
    assert not compiled
    assert len({bucket(length) for length in range(1, 4097)}) == 20
    assert all(length <= bucket(length) <= max(2 * length, 32) for length in range(1, 4097))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 12, "top_p": 0.6},
        {"top_k": 0},
        {"top_k": 5, "temperature": 0.7},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 0, "min_p": 0.2, "temperature": 1.5},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(options):
    model = tiny(TINY_LLAMA)
    odds = np.asarray(jax.nn.softmax(model(PROMPT).logits[0, -1] / options.get("temperature", 1)), np.float64)
    order = np.argsort(-odds)[: options["top_k"] or None]
    kept = odds[order] / odds[order].sum()
    order = order[np.cumsum(kept) - kept < options.get("top_p", 1.1)]
    order = order[odds[order] >= options.get("min_p", 0) * odds.max()]
    wanted = np.zeros_like(odds)
    wanted[order] = odds[order] / odds[order].sum()

    count = 8000
    draws = [
        jaxmp.generate(
            model, PROMPT.repeat(50, 0), do_sample=True, max_new_tokens=1, num_return_sequences=40, seed=seed, **options
        )
        for seed in range(count // 2000)
    ]
    seen = np.bincount(np.concatenate([out.ids[:, 0] for out in draws]), minlength=len(odds)) / count
    assert not seen[wanted == 0].any() and seen[wanted > 0.002].all()
    assert (np.abs(seen - wanted) <= 5 * np.sqrt(wanted / count) + 1 / count * (wanted > 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"top_p": 0.9, "num_return_sequences": 2}, {"num_beams": 3}], ids=str)
def test_samples_depend_on_the_seed_and_not_on_the_mesh(options):
    def sample(shape, seed):
        prompts = PROMPT.repeat(3, 0)
        return texts(
            jaxmp.generate(tiny(TINY_LLAMA, shape), prompts, do_sample=True, max_new_tokens=8, seed=seed, **options)
        )

    single = sample("1x1", 7)
    assert len(set(map(tuple, single))) == len(single)
    assert sample("2x3", 7) == single != sample("1x1", 8)


def test_scores_are_the_log_probabilities_of_the_ids():
    model = tiny(TINY_LLAMA)
    out = jaxmp.generate(model, PROMPT, do_sample=True, num_return_sequences=3, max_new_tokens=6)
    logits = model(np.concatenate([PROMPT.repeat(3, 0), out.ids], 1)).logits[:, 4:-1]
    assert_close(
        out.scores, np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), out.ids[..., None], 2).sum((1, 2))
    )


@pytest.mark.parametrize("options", first_is_quick({}, {"num_beams": 2}, {"do_sample": True}), ids=str)
def test_a_padding_row_never_wins(options):
    model = load_case("glm-hf", "1x5")
    # Every state becomes the same vector, and every row that the tokenizer has points away from it.
    model.norm.weight[...], model.norm.bias[...] = model.norm.weight[...] * 0, model.norm.bias[...] * 0 + 1
    real = np.arange(384)[:, None] < 361
    model.embedding.weight[...] = -abs(model.embedding.weight[...]) * real
    logits = np.asarray(model(PROMPT).logits)[0, -1]
    assert logits.argmax() >= 361 and logits[:361].max() < 0
    out = jaxmp.generate(model, PROMPT, max_new_tokens=4, eos_token_id=[], **options)
    assert out.lengths.tolist() == [4] and out.ids.max() < 361
    # Banned after the softmax: the scores still pay for the padding rows.
    assert_close(out.scores, [jax.nn.log_softmax(logits)[out.ids[0]].sum()])


def test_text_ends_when_no_token_is_left():
    model = jaxmp.init(TINY_LLAMA.replace(vocab_size=4, num_layers=1, eos_token_id=9, pad_token_id=9).build)
    out = jaxmp.generate(model, [[0]], no_repeat_ngram_size=1, max_new_tokens=6)
    assert sorted(texts(out)[0]) == [1, 2, 3] and out.ids[0, 3:].tolist() == [0, 0, 0] and np.isfinite(out.scores).all()


def test_rows_are_filled_with_the_padding_id_or_else_the_end_token():
    model = tiny(TINY_LLAMA)
    first = int(jaxmp.generate(model, PROMPT).ids[0, 0])
    assert model.config.pad_token_id is None and first != 7
    assert jaxmp.generate(model, PROMPT, max_new_tokens=3, eos_token_id=first).ids.tolist() == [[first] * 3]
    model.config = model.config.replace(pad_token_id=7)
    assert jaxmp.generate(model, PROMPT, max_new_tokens=3, eos_token_id=first).ids.tolist() == [[first, 7, 7]]


def test_generation_leaves_the_model_as_it_was():
    model = tiny(TINY_GLM)
    plain = jaxmp.generate(model, PROMPT).scores
    model.train()
    before = nnx.graphdef(model)
    assert jaxmp.generate(model, PROMPT).scores == plain
    assert nnx.graphdef(model) == before


def test_weights_that_are_not_numbers_are_reported():
    model = tiny(TINY_LLAMA)
    model.norm.weight[...] *= np.nan
    with pytest.raises(JaxmpError, match="logits are not finite"):
        jaxmp.generate(model, PROMPT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beam": 3}, "Unknown option of generate 'num_beam'. Did you mean 'num_beams'"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a whole number of at least 1"),
        ({"max_new_tokens": 62}, "would reach position 65.*at most 61 new tokens"),
        ({"min_new_tokens": 33}, "above max_new_tokens"),
        ({"num_return_sequences": 2}, "above num_beams"),
        ({"temperature": 0.5}, "Add do_sample=True"),
        ({"do_sample": True, "temperature": -1}, "temperature must be a number above 0"),
        ({"do_sample": True, "top_p": 1.5}, "top_p must be a number above 0 and at most 1"),
        ({"beam_rules": "hf"}, "Unknown beam_rules 'hf'"),
        ({"eos_token_id": 5000}, "eos_token_id.* is id 5000"),
        ({"attention_mask": [[0] * 5]}, "Row 0 of the attention mask hides every token"),
    ],
)
def test_mistakes_in_generate(options, message):
    with pytest.raises(JaxmpError, match=message):
        jaxmp.generate(tiny(TINY_GLM), PROMPT, **options)
