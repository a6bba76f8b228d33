"""A packed step gives the loss and gradients of the padded one, with dropout on, and does less work."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp.cli.main import main
from jaxmp.models import BertConfig, GPT2Config
from jaxmp.models.mixtral import MixtralConfig
from jaxmp.nn.packing import Packing
from jaxmp.tasks import Classify, Seq2Seq
from jaxmp.training import progress
from jaxmp.training.step import TrainStep
from tests import cudnn
from tests.helpers import (
    GLM_TOKENIZER,
    TEXTS,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    checkpoint,
    examples_of,
    load_case,
    logged,
    mesh,
    run,
    shared_case,
    tiny,
    with_random_adapters,
    word_pieces,
    write_lines,
)
from tests.marks import slow

LLAMA = "llama2-meta-mp2"
SIZES = {"hidden_size": 24, "num_layers": 2, "num_heads": 3, "init_std": 0.2}
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
SPARSE = MixtralConfig(**SIZES, **DROPOUT, vocab_size=1, mlp_size=20, balance_loss=0.1)
WORDS = " ".join(TEXTS).lower().split()
# One long text among short ones, so that most of a batch is padding.
RECORDS = [
    {"source": " ".join(WORDS[n : n + n]), "target": " ".join(WORDS[n : n + 1 + n % 3]), "label": n % 2}
    for n in (1, 2, 14, 3, 1, 4)
]
CLOZE = {"prompt": "{source} it was [MASK]", "seq_length": 96}


def with_words(config, shape, folder):
    model = tiny(config, shape)
    model.tokenizer = word_pieces(folder).with_tokens(["<extra_id_0>"])
    return model


def with_llamas_tokenizer(config, shape, **options):
    tokenizer = shared_case(LLAMA).tokenizer
    config = config.replace(vocab_size=len(tokenizer), eos_token_id=2)
    model = jaxmp.init(config.build, mesh=mesh(shape), **options) if options else tiny(config, shape)
    model.tokenizer = tokenizer
    return model


def llama(shape, _=None, **options):
    return with_llamas_tokenizer(TINY_LLAMA.replace(**DROPOUT), shape, **options)


MODELS = {
    "llama": llama,
    "mixtral": lambda shape, _: with_llamas_tokenizer(SPARSE, shape),
    "gpt2": lambda shape, _: with_llamas_tokenizer(GPT2Config(**SIZES, vocab_size=1), shape),
    "t5": lambda shape, folder: with_words(TINY_T5, shape, folder),
    "bert": lambda shape, folder: with_words(BertConfig(**SIZES, vocab_size=41), shape, folder),
    "glm": lambda shape, _: load_case("glm-mp1", shape, tokenizer=GLM_TOKENIZER),
    "chatglm": lambda shape, _: load_case("chatglm-hf", shape, {"dropout": 0.1}, tokenizer=GLM_TOKENIZER),
    "chatglm2": lambda shape, _: load_case("chatglm2-hf", shape, {"dropout": 0.1}),
}
TASKS = {
    "seq2seq": Seq2Seq(source_length=80, target_length=24, label_smoothing=0.1),
    "masked seq2seq": Seq2Seq(source_length=48, target_length=12, mask_padding=True),
    "head": Classify(prompt="{source}", seq_length=48),
    "cloze": Classify(**CLOZE | {"seq_length": 48}, label_words="bad,good"),
    "long labels": Classify(**CLOZE, label_words="awful,the best"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("packing") / "train.jsonl", RECORDS)


@pytest.fixture
def batches(monkeypatch):
    """Those that reach a step."""
    seen, take = [], TrainStep._take
    monkeypatch.setattr(TrainStep, "_take", lambda step, batch, *rest: seen.append(batch) or take(step, batch, *rest))
    return seen


def one_step(task, model, data, **options):
    """Its loss and its gradients."""
    task.adapt(model, [data], 0)
    before, examples = arrays(model), examples_of(task, model, data)
    settings = {"loss_fn": task.loss, "optimizer": optax.sgd(1.0), "progress": False, **options}
    loss = jaxmp.Trainer(model, examples, steps=1, batch_size=len(RECORDS), **settings).fit()["loss"]
    return loss, {path: before[path] - after for path, after in arrays(model).items()}


def assert_same_step(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    largest = max(np.abs(gradient).max() for gradient in theirs[1].values())
    for path, gradient in theirs[1].items():
        assert_close(ours[1][path], gradient, 1e-6 + 1e-4 * largest)


def packed_share(batch):
    """The tokens that the layers run on, over those of the padded batch."""
    arrangement = batch["arrangement"]
    padded = sum(batch[name].size for name in ("input_ids", "decoder_input_ids") if name in batch)
    return arrangement.rows * sum(arrangement.sizes) / padded


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("seq2seq", "llama"),
        *(slow("seq2seq", family) for family in ("gpt2", "t5", "chatglm2", "mixtral")),
        *(slow("masked seq2seq", family) for family in ("glm", "chatglm")),
        *(slow("head", family) for family in ("llama", "bert")),
        *(slow("cloze", family) for family in ("glm", "t5", "bert")),
        slow("long labels", "llama"),
    ],
)
def test_packed_is_unpacked(task, family, data, batches):
    def step(shape, **options):
        return one_step(TASKS[task], MODELS[family](shape, data.parent), data, **options)

    padded = step("1x1", pack=False)
    assert "arrangement" not in batches[-1]
    for shape in ("1x1", "2x4"):
        assert_same_step(step(shape), padded)
        assert packed_share(batches[-1]) <= 0.9
    assert batches[-1]["arrangement"].rows == 2  # one for each data shard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "family", "shape"),
    [
        ("seq2seq", "t5", "stage=2,context=2"),
        ("masked seq2seq", "glm", "stage=2,data=2"),
        ("seq2seq", "mixtral", "stage=2,context=2"),  # three heads, so the queries go in stripes
        ("long labels", "llama", "stage=2"),
    ],
)
def test_packed_rows_on_stages(task, family, shape, data, batches):
    padded = one_step(TASKS[task], MODELS[family]("1x1", data.parent), data, pack=False)
    assert_same_step(one_step(TASKS[task], MODELS[family](shape, data.parent), data, microbatches=2), padded)
    assert batches[-1]["arrangement"].rows == 2 * mesh(shape).shape["data"]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
def test_examples_of_several_rows_keep_their_dropout_in_microbatches(pack, data):
    whole = one_step(TASKS["long labels"], llama("1x1"), data, pack=False)
    assert_same_step(one_step(TASKS["long labels"], llama("1x1"), data, pack=pack, microbatches=2), whole)


@pytest.mark.slow
def test_packing_combines_with_adapters_and_the_memory_options(data, batches):
    def step(shape, layout=None, **options):
        model = jaxmp.add_prefix(jaxmp.add_lora(llama(shape, **layout or {}), 2, dropout=0.2), 3)
        return one_step(TASKS["seq2seq"], with_random_adapters(model), data, **options)

    layout = {"fsdp": True, "remat": True, "sequence_parallel": True}
    assert_same_step(step("2x2", layout, microbatches=2, runner="unrolled"), step("1x1", pack=False))
    assert batches[0]["arrangement"].sizes  # with 3 examples a microbatch, on 2 data shards


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN is imitated only on CPU devices")
@pytest.mark.slow
def test_cudnn_gets_a_packed_steps_lengths_and_no_bias(data, batches):
    def step(shape, **options):
        return one_step(TASKS["seq2seq"], with_llamas_tokenizer(config, shape), data, **options)

    config = TINY_LLAMA.replace(head_dim=8)  # cuDNN takes multiples of 8
    padded = step("1x1", pack=False)
    with cudnn.imitated() as calls:
        assert_same_step(step("2x2"), padded)
    assert batches[-1]["arrangement"].sizes and calls and all(len(bias) < 4 for _, bias in calls)


@pytest.mark.slow
def test_glms_original_recipe_attends_to_its_padding_and_so_keeps_it(data, batches):
    one_step(Seq2Seq(source_length=48, target_length=12), MODELS["glm"]("1x1", None), data)
    assert "arrangement" not in batches[0]


def test_a_layer_of_the_users_own_keeps_the_padding(data, batches):
    class Centred(nnx.Module):
        def __call__(self, x):
            return x - x.mean(1, keepdims=True)  # it mixes tokens, which jaxmp cannot know

    model = llama("1x1")
    model.norm = Centred()
    one_step(TASKS["seq2seq"], model, data)
    assert "arrangement" not in batches[0]


@pytest.mark.parametrize("flag", [[], ["--no-pack"]], ids=["default", "off"])
def test_the_command_packs_by_default_and_counts_real_tokens(flag, data, batches, tmp_path, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(clock)))  # a second a reading
    job = ["--task", "seq2seq", "--model", checkpoint(LLAMA), "--data", data, "--mesh", "model=1", "--out", tmp_path]
    run(main, "train", *job, "--steps", 1, "--batch-size", len(RECORDS), *flag)
    assert ("arrangement" in batches[0]) == (not flag)
    pairs, (row,) = examples_of(Seq2Seq(), shared_case(LLAMA), data).trained.pairs, logged(tmp_path)
    assert row["tokens_per_second"] == sum(len(pair.context) + len(pair.answer) for pair in pairs)


def test_tokens_move_to_their_packed_places_and_back():
    packing = Packing.of(np.arange(3), np.array([2, 0, 3]), width=3, rows=2, per_row=2, size=4)
    x = np.arange(1, 10).reshape(3, 3)
    assert packing.pack(x).tolist() == [[1, 2, 0, 0], [7, 8, 9, 0]]
    assert packing.unpack(packing.pack(x)).tolist() == [[1, 2, 0], [0, 0, 0], [7, 8, 9]]
