"""The five failures that jaxmp exists to end, each on a small model, and each named for what went wrong."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpWarning, nn
from jaxmp.cli.main import main
from jaxmp.tasks import Forecast, Seq2Seq
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    SMALL_FORECAST,
    TEXTS,
    assert_close,
    checkpoint,
    edit_json,
    load_case,
    logged,
    mesh,
    random_ids,
    read_lines,
    run,
    share,
    word_pieces,
    write_lines,
    write_series,
)

PAIRS = REFERENCE / "glm-tokenizer" / "seq2seq"


def losses(folder):
    return [row["loss"] for row in logged(folder)]


class Custom(nnx.Module):
    def __init__(self, rngs):
        self.embedding = nn.Embedding(250, 32, rngs=rngs)
        self.block = nn.Block(
            nn.Attention(32, 4, dropout=0.1, rngs=rngs), nn.MLP(32, 64, rngs=rngs), lambda: nnx.LayerNorm(32, rngs=rngs)
        )

    def __call__(self, input_ids):
        return self.embedding.attend(self.block(self.embedding(input_ids), mask=nn.Mask(causal=True)))


def test_a_custom_models_loss_stuck_on_two_gpus_and_its_one_gpu_checkpoint_would_not_load(tmp_path):
    ids = random_ids((8, 10), 250)

    def train(shape, name, steps):
        model = jaxmp.init(Custom, mesh=mesh(shape))
        options = {"optimizer": optax.adam(0.02), "steps": steps, "log_interval": 1}
        jaxmp.Trainer(model, {"input_ids": ids, "labels": ids}, out=tmp_path / name, **options).fit()
        assert share(model.embedding.weight[...]) == 1 / int(shape[-1])
        return losses(tmp_path / name)

    single = train("1x1", "one", 20)
    assert single[-1] < single[0] / 3
    assert_close(train("1x2", "two", 20), single, atol=1e-3)
    train("1x1", "continued", 8)
    assert_close(train("1x2", "continued", 20), single, atol=1e-3)


@pytest.mark.slow
def test_glms_beam_search_indexed_past_its_vocabulary_slice_at_8_and_its_evaluation_hung_at_4(tmp_path):
    job = ["train", "--task", "customization", "--load-pretrained", checkpoint("glm-mp4"), "--num-heads", 8]
    job += ["--tokenizer", GLM_TOKENIZER, "--data-dir", PAIRS, "--src-seq-length", 20, "--tgt-seq-length", 10]
    job += [
        *("--num-beams", 5, "--min-tgt-length", 4, "--length-penalty", 0.7, "--no-repeat-ngram-size", 3),
        "--select-topk",
    ]
    job += [
        *("--train-iters", 6, "--eval-interval", 3, "--batch-size", 3, "--label-smoothing", 0.1, "--lr", 2e-3),
        *("--log-interval", 1),
    ]
    found = {}
    for size in (1, 8, 4):
        mesh(f"1x{size}")
        result = run(main, *job, "--mesh", f"model={size}", "--save", tmp_path / str(size), "--json")
        found[size] = [read_lines(tmp_path / str(size) / "predictions" / f"{step}.jsonl") for step in (3, 6)]
        assert json.loads(result.stdout)["rouge1"] == logged(tmp_path / "1")[-1]["eval_rouge1"] > 0
        assert_close(losses(tmp_path / str(size)), losses(tmp_path / "1"), atol=1e-3)
    assert found[8] == found[4] == found[1] and found[1][0] != found[1][1]


@pytest.mark.slow
def test_layer_norms_were_split_and_hugging_face_glm_would_not_load_with_a_sharded_offloaded_optimiser(tmp_path):
    task, options = Seq2Seq(source_length=20, target_length=10), {"steps": 6, "batch_size": 4, "log_interval": 1}
    task.train(load_case("glm-hf"), PAIRS / "train.source", out=tmp_path / "one", **options)
    model = load_case("glm-hf", "2x2")
    task.train(model, PAIRS / "train.source", out=tmp_path / "four", shard_optimizer=True, offload=True, **options)
    assert_close(losses(tmp_path / "four"), losses(tmp_path / "one"), atol=1e-3)

    state = jaxmp.train_step(model, optax.adam(1e-3), shard_optimizer=True, offload=True).optimizer_state[0].mu
    for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        moment = dict(nnx.to_flat_state(state))[path].get_value()
        assert moment.sharding.memory_kind == "pinned_host"
        if "norm" in path[-2]:
            assert share(weight[...]) == 1 and jax.tree.leaves(tuple(moment.sharding.spec)) == ["data"]
        elif path[-2:] == ("up", "weight"):
            assert (share(weight[...]), share(moment)) == (1 / 2, 1 / 4)


@pytest.mark.slow
def test_t5_with_12_heads_crashed_in_a_reshape_on_8_gpus(tmp_path):
    """As in that job, the tokenizer is BERT's, with the sentinels added."""
    word_pieces(tmp_path)
    data = write_lines(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])
    job = ["train", "--task", "span", "--model", "mt5-base", "--tokenizer", tmp_path / "vocab.txt", "--data", data]
    for field in ("hidden_size=24", "head_dim=4", "mlp_size=40", "num_layers=1"):
        job += ["--config", field]
    job += ["--seq-length", 16, "--steps", 8, "--lr", 0.01, "--log-interval", 1]
    for size in (1, 8):
        mesh(f"1x{size}")
        run(main, *job, "--mesh", f"model={size}", "--out", tmp_path / str(size))
    assert losses(tmp_path / "1")[-1] < losses(tmp_path / "1")[0] - 1
    assert_close(losses(tmp_path / "8"), losses(tmp_path / "1"), atol=1e-3)
    model = jaxmp.load(tmp_path / "8", mesh=mesh("1x8"))
    assert model.config.num_heads == 12 and share(model.encoder.layers.block.attention.query.weight[...]) == 1 / 8


@pytest.mark.slow
def test_an_added_pad_token_had_no_row_in_time_llms_table(tmp_path):
    backbone = shutil.copytree(REFERENCE / "time-llm" / "backbone", tmp_path / "backbone")
    edit_json(backbone / "config.json", eos_token_id=None, pad_token_id=203)
    edit_json(backbone / "tokenizer_config.json", eos_token=None, pad_token="[PAD]")
    (backbone / "generation_config.json").unlink()
    (backbone / "tokenizer.json").write_text((backbone / "tokenizer.json").read_text().replace("</s>", "<unused>"))
    (backbone / "added_tokens.json").write_text('{"[PAD]": 203}')
    data, results = write_series(tmp_path / "a.csv"), []
    for shape in ("1x1", "1x4"):
        with pytest.warns(JaxmpWarning, match=r"'\[PAD\]' \(id 203\) cannot be used"):
            model = jaxmp.load(backbone, mesh=mesh(shape))
        assert model.tokenizer.specials.roles["eos"] is None and model.tokenizer.specials.roles["pad"] == 203
        result = Forecast(**SMALL_FORECAST).train(model, data, steps=5, eval_batch_size=30, optimizer=jaxmp.AdamW(0.01))
        results.append([result["loss"], result["eval_mse"]])
    assert np.isfinite(results).all() and model.embedding.rows == 203
    assert_close(*results, atol=1e-3)
