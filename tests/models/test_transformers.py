"""Tiny random models saved by transformers give its logits, losses, gradients and texts."""

import functools

import numpy as np
import optax
import pytest

import jaxmp
from tests.helpers import (
    assert_close,
    assert_same_bits,
    convert,
    mean_loss,
    mesh,
    random_ids,
    read_json,
    stored,
    texts,
    word_pieces,
    write_lines,
)
from tests.marks import grid
from tests.oracles import MODELS, call, new_tokens, random_model, torch, transformers

IDS = random_ids((3, 30), 211)
RIGHT = (np.arange(30) < np.array([[30], [22], [7]])).astype(int)
LEFT = RIGHT[:, ::-1].copy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        model, folder = random_model(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return save


def inputs_for(name):
    extra = {"decoder_input_ids": IDS[::-1, :25].copy()} if "t5" in name else {}
    extra |= {"token_type_ids": IDS % 2} if "bert" in name else {}
    return {"input_ids": IDS, "attention_mask": RIGHT, **extra}


def first_output(out):
    return out[0].numpy()


@pytest.mark.parametrize("name", grid(MODELS, quick=["llama", "t5", "gpt2", "bert-classifier"]))
def test_outputs_on_an_uneven_mesh(name, saved):
    theirs, folder = saved(name)
    inputs = inputs_for(name)
    wanted = call(theirs, **inputs, output_hidden_states=True)
    out = jaxmp.load(folder, mesh=mesh("2x4"))(**inputs, output_hidden_states=True)
    real = np.ones((3, 25), bool) if "t5" in name else RIGHT > 0
    states = wanted.decoder_hidden_states if "t5" in name else wanted.hidden_states
    for ours, state in zip(out.hidden_states, states, strict=True):
        assert_close(np.asarray(ours)[real], state.numpy()[real])
    if name in ("bert-classifier", "bert-bare"):
        assert out.logits is None
    else:
        assert_close(np.asarray(out.logits)[real], first_output(wanted)[real])
    if name in ("bert-classifier", "bert-pretraining"):
        assert_close(out.class_logits, wanted[name == "bert-pretraining"])


@pytest.mark.parametrize("name", grid(MODELS, quick=["llama", "t5"]))
def test_an_export_is_exact_and_opens_in_transformers(name, saved, tmp_path):
    theirs, folder = saved(name)
    convert(folder, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "hf", "--to", "hf")
    assert_same_bits(stored(tmp_path / "hf"), stored(folder))
    kind = transformers.T5ForConditionalGeneration if name == "mt5" else type(theirs)
    again, report = kind.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    assert_close(first_output(call(again, **inputs_for(name))), first_output(call(theirs, **inputs_for(name))), 1e-6)


def test_t5_scales_its_output_only_when_tied(saved):
    """Against the plain product, as transformers is the oracle above."""
    for name, scale in (("t5", 32**-0.5), ("t5-v1.1", 1)):
        model = jaxmp.load(saved(name)[1])
        out = model(**inputs_for(name))
        assert (model.head is None) == (name == "t5")
        table = np.asarray((model.head or model.embedding).weight[...])
        assert_close(out.logits, scale * np.asarray(out.last_hidden_state) @ table.T)


@pytest.mark.parametrize("name", grid(["llama3-tied", "glm4", "t5-v1.1", "gpt2", "bert"], quick=["glm4"]))
def test_training_follows_pytorchs_adamw(name, saved):
    theirs = random_model(name)  # in eval mode: no dropout
    rates = {field: 0.0 for field in vars(jaxmp.load(saved(name)[1]).config) if "dropout" in field}
    step = jaxmp.train_step(
        jaxmp.load(saved(name)[1], mesh=mesh("1x1" if name == "glm4" else "2x4"), config=rates),
        optax.adamw(1e-3, weight_decay=0.1),
    )
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.1)
    batch = {"input_ids": IDS, "attention_mask": RIGHT, "labels": np.where(RIGHT, IDS, -100)}
    for _ in range(8):
        loss = theirs(**{key: torch.tensor(value) for key, value in batch.items()}).loss
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters() if p.grad is not None])
        optimizer.step()
        optimizer.zero_grad()
        metrics = step(batch)
        assert_close([metrics["loss"], metrics["grad_norm"]], [loss.item(), norm.item()], atol=1e-3)


@pytest.mark.slow
def test_an_eager_loss(saved):
    theirs, folder = saved("llama")
    batch = {"input_ids": IDS[:, :8], "labels": IDS[:, :8]}
    assert_close(mean_loss(jaxmp.load(folder), batch), call(theirs, **batch).loss, atol=1e-5)


def likely_ends(theirs, mask, beams):
    """Tokens that this random model does produce, so that texts end at different lengths."""
    rows, _ = new_tokens(theirs, IDS, mask, max_new_tokens=8, min_new_tokens=8, no_repeat_ngram_size=2, num_beams=beams)
    return [rows[0][5], rows[1][2]]


@pytest.mark.parametrize(
    ("name", "shape"),
    grid(
        [("llama", "1x1"), ("glm4", "1x4"), ("gpt2", "1x4"), ("t5", "1x1"), ("t5-v1.1", "1x8")], quick=[("t5", "1x1")]
    ),
)
@pytest.mark.parametrize("beams", grid([1, 4], quick=[4]))
def test_generation(name, shape, beams, saved):
    theirs, folder = saved(name)
    model, mask = jaxmp.load(folder, mesh=mesh(shape)), RIGHT if "t5" in name else LEFT
    fixed = {"num_beams": beams, "num_return_sequences": beams, "no_repeat_ngram_size": 2, "repetition_penalty": 1.1}
    fixed |= {"eos_token_id": likely_ends(theirs, mask, beams)}
    penalties = [{"length_penalty": value} for value in (0.0, 0.6, 2.0, -1.0) if beams > 1]
    lengths = set()
    for options in [{}, {"min_new_tokens": 6}, {"max_new_tokens": 3}, *penalties]:
        options = {"max_new_tokens": 14, **fixed, **options}
        out = jaxmp.generate(model, IDS, attention_mask=mask, **options)
        # Row by row, since transformers counts a prompt's padding as tokens that it has seen.
        alone = [new_tokens(theirs, ids[None, keep > 0], **options) for ids, keep in zip(IDS, mask, strict=True)]
        assert texts(out) == [row for rows, _ in alone for row in rows], options
        if beams > 1:
            np.testing.assert_allclose(out.scores, np.concatenate([scores for _, scores in alone]), rtol=1e-4)
        lengths |= set(out.lengths.tolist())
    assert len(lengths) > 2


def test_bert_cannot_generate(saved):
    with pytest.raises(jaxmp.JaxmpError, match="Bert cannot generate"):
        jaxmp.generate(jaxmp.load(saved("bert")[1]), IDS)


def test_both_spellings_of_the_rope_settings(saved, tmp_path):
    _, folder = saved("llama3-tied")
    convert(folder, tmp_path / "old", "--to", "hf")
    assert "rope_parameters" in read_json(folder / "config.json")
    assert "rope_parameters" not in read_json(tmp_path / "old" / "config.json")
    config = jaxmp.load(folder).config
    assert jaxmp.load(tmp_path / "old").config == config
    assert (config.rope_theta, config.rope_scaling.factor, config.rope_scaling.original_max_positions) == (5e5, 32, 64)


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["constant_with_warmup", "linear", "cosine"])
def test_the_curve_is_pytorchs_with_adamw_clipping_and_a_schedule(decay, saved):
    theirs, folder = saved("llama-biased")
    theirs, batches = type(theirs).from_pretrained(folder), random_ids((4, 4, 12), 211)
    groups = [
        {"params": [p for p in theirs.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 3e-3, (0.9, 0.95))
    schedule = transformers.get_scheduler(decay, optimizer, num_warmup_steps=4, num_training_steps=20)
    ours = jaxmp.AdamW(3e-3, warmup=0.2, decay=decay.partition("_")[0], weight_decay=0.5, betas=(0.9, 0.95))
    step = jaxmp.train_step(jaxmp.load(folder, mesh=mesh("2x4" if decay == "cosine" else "1x1")), ours.build(20))
    for number in range(20):
        ids = batches[number % 4]
        (loss := theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0) > 1
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        assert_close(step({"input_ids": ids, "labels": ids})["loss"], loss.item())


def test_a_berts_new_head_of_two_classes_is_not_its_next_sentence_head(saved, tmp_path):
    model = jaxmp.load(saved("bert-pretraining")[1])
    data = write_lines(tmp_path / "a.jsonl", [{"text": "a film", "label": label} for label in ("bad", "good")])
    model.tokenizer, before = word_pieces(tmp_path), np.asarray(model.pooler.classifier.weight[...])
    with pytest.raises(jaxmp.JaxmpError, match="no classification head"):
        jaxmp.tasks.Classify().evaluate(model, data)
    jaxmp.tasks.Classify().adapt(model, [data], 0)
    assert not np.array_equal(model.pooler.classifier.weight[...], before)

    jaxmp.save(model, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "hf", "--to", "hf")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
    assert_close(call(theirs, input_ids=IDS).logits, model(IDS).class_logits)
    assert theirs.config.id2label == {0: "bad", 1: "good"}
    assert jaxmp.load(tmp_path / "hf").config.class_names == ("bad", "good")
