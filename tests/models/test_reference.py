"""Checkpoints written by the original code give that code's answers, on even and uneven meshes."""

import dataclasses
from itertools import product

import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp.decoding import decoder
from jaxmp.models.blanks import blank_context
from jaxmp.tasks.complete import complete
from tests.helpers import (
    REFERENCE,
    arrays,
    assert_close,
    assert_same_bits,
    checkpoint,
    expected,
    load_case,
    mean_loss,
    read_json,
    shared_case,
    stored,
    texts,
)
from tests.marks import grid

ALL_MESHES = ["1x1", "1x8", "2x4", "1x5", "2x3"]
MAIN = ["glm-mp1", "glm-mp4", "glm-hf", "llama2-meta-mp2", "llama3-meta-mp2"]
MORE = ["glm-zero2", "sat-glm-mp2", "sat-llama-mp2", "chatglm-hf", "chatglm2-hf", "glm130b-sat-mp2"]
GENERATION = read_json(REFERENCE / "glm-mp1" / "generation.json")
PROMPTS = {key: np.array([prompt[key] for prompt in GENERATION["prompts"]]) for key in GENERATION["prompts"][0]}


def inputs_of(case, data, prefix=""):
    inputs = {name: data.get(prefix + name) for name in ("input_ids", "position_ids", "attention_mask")}
    mask = inputs["attention_mask"]
    if mask is not None and mask.ndim == 1:
        inputs["prefix_length"] = inputs.pop("attention_mask")
    elif case in ("chatglm-hf", "glm130b-sat-mp2"):
        inputs["attention_mask"] = ~mask  # there, True means blocked
    return {name: value for name, value in inputs.items() if value is not None}


def batch_of(case, data):
    return {**inputs_of(case, data), "labels": np.where(data.get("loss_mask", 1), data["labels"], -100)}


@pytest.mark.parametrize(
    ("case", "shape"),
    grid(
        [*product(MAIN, ALL_MESHES), *product(MORE, ["1x1", "2x4", "2x3"])],
        quick=[*product(MAIN + MORE, ["1x1"]), ("glm-mp4", "1x5"), ("llama3-meta-mp2", "2x3")],
    ),
)
def test_logits(case, shape):
    data = expected(case)
    assert_close(shared_case(case, shape)(**inputs_of(case, data)).logits, data["logits"])


@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_an_explicit_mask(shape):
    data = expected("glm-mp4")
    out = shared_case("glm-mp4", shape)(data["input_ids"][:2], data["dense/attention_mask"], data["position_ids"][:2])
    assert_close(out.logits, data["dense/logits"])


@pytest.mark.parametrize("case", ["llama2-meta-mp2", "llama3-meta-mp2", "chatglm2-hf"])
def test_a_long_row(case):
    data = expected(case)
    assert_close(shared_case(case)(data["long_input_ids"]).logits[:, -4:], data["long_logits"], atol=1e-3)


@pytest.mark.parametrize("case", ["chatglm-hf", "chatglm2-hf"])
def test_a_left_padded_batch(case):
    data, model = expected(case), shared_case(case, "2x3")
    real = data["padded_input_ids"] != model.config.pad_token_id
    for inputs in (inputs_of(case, data, "padded_"), {"input_ids": data["padded_input_ids"], "attention_mask": real}):
        assert_close(np.asarray(model(**inputs).logits)[real], data["padded_logits"][real])


def test_positions_and_prefix_follow_from_the_ids():
    data = expected("chatglm-hf")
    assert_close(shared_case("chatglm-hf")(data["input_ids"]).logits, data["logits"])
    data = expected("glm-mp1")
    real = data["loss_mask"] > 0
    logits = shared_case("glm-mp1")(data["input_ids"], position_ids=data["position_ids"]).logits
    assert_close(np.asarray(logits)[real], data["logits"][real])


def torch_gradient(gradients, name):
    """Our gradient in the shape of the PyTorch tensor `name`, mapped by hand."""
    if "word_embeddings" in name or "lm_head" in name:
        return gradients["params.embedding.weight" if "word" in name else "params.head.weight"]
    _, _, layer, module = name.removesuffix(".weight").split(".", 3)
    parts = {
        "attention.query_key_value": ["attention.query", "attention.key", "attention.value"],
        "attention.dense": ["attention.output"],
        "mlp.dense_4h_to_h": ["mlp.down"],
        "input_layernorm": ["attention_norm"],
    }[module]
    return np.concatenate([gradients[f"params.layers.{layer}.{part}.weight"] for part in parts])


@pytest.mark.parametrize(
    ("case", "shape"),
    grid(
        [
            *product(["glm-mp4"], ALL_MESHES),
            ("glm-mp1", "1x1"),
            ("glm-hf", "1x1"),
            ("glm-hf", "2x3"),
            ("sat-glm-mp2", "1x8"),
            ("sat-llama-mp2", "2x3"),
        ],
        quick=[("glm-mp4", "1x5")],
    ),
)
def test_loss_and_gradients(case, shape):
    data, model = expected(case), nnx.clone(shared_case(case, shape))
    model.shift_labels = False  # the references' labels are aligned, for LLaMA too
    loss, gradients = nnx.jit(nnx.value_and_grad(mean_loss))(model, batch_of(case, data))
    assert_close(loss, data["loss"], atol=1e-5)
    nnx.update(model, gradients)
    gradients, names = arrays(model), [name for name in data if name.startswith("grad/")]
    assert names
    for name in names:
        assert_close(torch_gradient(gradients, name[5:]).reshape(data[name].shape), data[name], atol=1e-5)


@pytest.mark.parametrize(
    ("case", "shape"), grid([("glm-mp1", "1x1"), ("glm-mp4", "1x5"), ("glm-zero2", "2x4")], quick=[("glm-mp4", "1x5")])
)
def test_label_smoothing_covers_the_whole_vocabulary(case, shape):
    data = expected("glm-mp1" if case == "glm-mp4" else case)
    smoothed = nnx.jit(lambda model, batch: mean_loss(model, batch, label_smoothing=0.1))
    assert_close(smoothed(shared_case(case, shape), batch_of(case, data)), data["loss_smoothed"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["chatglm-hf", "chatglm2-hf", "glm130b-sat-mp2"])
def test_the_chatglm_family_trains_on_shifted_labels(case):
    data = expected(case)
    step = jaxmp.train_step(load_case(case, "2x3"), optax.adam(1e-3))
    losses = [float(step({**inputs_of(case, data), "labels": data["input_ids"]})["loss"]) for _ in range(5)]
    first = optax.softmax_cross_entropy_with_integer_labels(data["logits"][:, :-1], data["input_ids"][:, 1:])
    assert_close(losses[0], first.mean())
    assert losses[-1] < losses[0] - 1


def test_fused_shards_join_part_by_part():
    assert_same_bits(stored(checkpoint("glm-mp4"), num_heads=8), stored(checkpoint("glm-mp1"), num_heads=8))


@pytest.mark.parametrize(
    ("case", "shape"),
    grid(
        [
            *product(["llama3-meta-mp2"], ALL_MESHES),
            *product(["llama2-meta-mp2", "chatglm-hf", "chatglm2-hf"], ["1x1", "2x3"]),
        ],
        quick=[("llama3-meta-mp2", "2x3"), ("chatglm-hf", "1x1")],
    ),
)
def test_greedy(case, shape):
    data = expected(case)
    out = jaxmp.generate(shared_case(case, shape), data["prompt_ids"], max_new_tokens=16)
    assert out.ids.tolist() == data["greedy_ids"].tolist()


@pytest.mark.parametrize("shape", grid(["1x1", "1x8"], quick=["1x1"]))
def test_glm_130b_continues_and_fills(shape):
    data = expected("glm130b-sat-mp2")
    tokens = {"mask_token_ids": [240, 242], "gmask_token_id": 241, "sop_token_id": 244}
    model = load_case("glm130b-sat-mp2", shape, tokens)
    assert_close(model(data["input_ids"]).logits, data["logits"])
    out = jaxmp.generate(model, np.concatenate([data["prompt_ids"], data["infill_prompt_ids"]]), max_new_tokens=16)
    assert out.ids.tolist() == [*data["greedy_ids"].tolist(), *data["infill_greedy_ids"].tolist()]


@pytest.mark.parametrize("shape", grid(["1x1", "2x4", "1x5"], quick=["1x1"]))
def test_glm_greedy(shape):
    given = {"position_ids": PROMPTS["position_ids"], "prefix_length": PROMPTS["attention_mask"]}
    results = GENERATION["greedy"]["results"]
    for keywords in (given, {}):
        out = jaxmp.generate(shared_case("glm-mp4", shape), PROMPTS["input_ids"], max_new_tokens=16, **keywords)
        assert texts(out) == [result["tokens"] for result in results]
        assert_close(out.scores, [result["sum_logprob"] for result in results])
    assert out.ids[0].tolist() == [*results[0]["tokens"], GENERATION["eop_id"], *[GENERATION["pad_id"]] * 9]


def check_beam_run(run, shape):
    settings, results = GENERATION["runs"][run]["settings"], GENERATION["runs"][run]["results"]
    index = np.arange(PROMPTS["input_ids"].shape[1])
    real = (index < PROMPTS["context_length"][:, None]) | (index >= GENERATION["src_seq_length"])
    out = jaxmp.generate(
        shared_case("glm-mp4", shape),
        PROMPTS["input_ids"],
        position_ids=PROMPTS["position_ids"],
        prefix_length=PROMPTS["attention_mask"],
        attention_mask=real if settings["mask_pad_token"] else None,
        max_new_tokens=settings["tgt_seq_length"],
        min_new_tokens=settings["min_tgt_length"],
        num_return_sequences=settings["num_beams"],
        **{name: settings[name] for name in ("num_beams", "length_penalty", "no_repeat_ngram_size")},
    )
    assert texts(out) == [found["tokens"] for row in results for found in row]
    assert_close(out.scores, [found["score"] for row in results for found in row])


@pytest.mark.parametrize("shape", grid(ALL_MESHES, quick=["1x8"]))
def test_beam_search_sees_the_whole_vocabulary(shape):
    for run in ("beam", "beam_no_min_length", "beam_length_penalty_1", "beam_length_penalty_0", "beam_padding_hidden"):
        check_beam_run(run, shape)


@pytest.mark.slow
def test_beam_search_with_repeats():
    check_beam_run("beam_repeats_allowed", "1x1")


def test_a_search_with_one_beam(monkeypatch):
    """`num_beams=1` is greedy, so only this reaches the search's stopping rule at its tightest."""
    read = decoder.read_options

    def with_beams(*arguments, **options):
        shape, numbers = read(*arguments, **options)
        return dataclasses.replace(shape, beams=True), numbers

    monkeypatch.setattr(decoder, "read_options", with_beams)
    check_beam_run("one_beam", "1x1")


@pytest.mark.parametrize("example", read_json(REFERENCE / "glm-tokenizer" / "expected.json")["prompts"])
def test_glm_prompts(example):
    model = shared_case("glm-mp1")
    tokenizer, context = model.tokenizer, example["input_ids"]
    assert blank_context(tokenizer, example["prompt"]) == context
    blanks = iter(np.reshape(example["output_ids"][len(context) :], (-1, 7))[:, 1:].tolist())
    filled = [i for token in context for i in (next(blanks) if token in (355, 359, 360) else [token])]
    whole = tokenizer.decode(filled, skip_special_tokens=True)
    (text,) = complete(model, [example["prompt"]], max_new_tokens=6)
    assert text == (whole if "MASK]" in example["prompt"] else whole.removeprefix("老师说,学"))
