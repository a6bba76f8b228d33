import contextlib
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from flax import nnx

import jaxmp
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.cli.convert import main as convert_command
from jaxmp.cli.devices import read_mesh
from jaxmp.converters.source import open_checkpoint
from jaxmp.models import GLMConfig, LlamaConfig, T5Config
from jaxmp.sharding.hosts import Hosts
from jaxmp.tasks.base import Reading

REFERENCE = Path(__file__).parent / "reference"
CASES = Path(__file__).parent / "cases"
GLM_TOKENIZER = REFERENCE / "glm-tokenizer" / "cog-pretrain.model"
HEADS = {"glm-mp1": 8, "glm-mp4": 8, "glm-zero2": 4}

# Nothing divides by 8: 12 heads, and a vocabulary that shares a factor with it or none.
TINY = {"hidden_size": 48, "num_layers": 2, "num_heads": 12}
TINY_GLM = GLMConfig(**TINY, vocab_size=1002, max_positions=65)
TINY_LLAMA = LlamaConfig(**TINY, vocab_size=251, num_kv_heads=2, mlp_size=100, init_std=0.2)
TINY_T5 = T5Config(**TINY, vocab_size=251, mlp_size=50, head_dim=8)

TEXTS = [
    f"The {thing} {verb} in the {place}, and nobody knew why."
    for thing, verb in [("cat", "slept"), ("old train", "stopped"), ("music", "played")]
    for place in ("garden", "middle of the night", "rain")
]


def mesh(shape):
    """From "2x4", which is data and model, or from "stage=2,model=4"."""
    sizes = read_mesh(shape if "=" in shape else "data={},model={}".format(*shape.split("x")))
    if sizes.least_devices > jax.device_count():
        pytest.skip(f"needs {sizes.least_devices} devices")
    return jaxmp.make_mesh(**sizes._asdict())


def checkpoint(case):
    return REFERENCE / case / "checkpoint"


def copy_of(case, folder):
    return Path(shutil.copytree(checkpoint(case), folder / case))


def expected(case):
    return dict(np.load(REFERENCE / case / "expected.npz"))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in read_json(path).items() if key not in drop}
    path.write_text(json.dumps(values | changes))


def heads_of(case):
    return {"num_heads": HEADS[case]} if case in HEADS else {}


def load_case(case, shape="1x1", config=None, **options):
    return jaxmp.load(checkpoint(case), mesh=mesh(shape), config=heads_of(case) | (config or {}), **options)


@functools.cache
def shared_case(case, shape="1x1"):
    """For tests that leave the model as it is."""
    return load_case(case, shape, **({"tokenizer": GLM_TOKENIZER} if case in HEADS else {}))


@functools.cache
def _first_weights(config):
    return jaxmp.init(config.build)


def tiny(config, shape="1x1", **options):
    """A fresh model. Copying one is much quicker than compiling `init` for each mesh."""
    graphdef, state = nnx.split(_first_weights(config))
    return jaxmp.shard(nnx.merge(graphdef, jax.device_put(state, may_alias=False)), mesh(shape), **options)


def random_ids(shape, vocab=251, seed=0):
    return np.random.default_rng(seed).integers(3, vocab, shape)


def arrays(model, group="params"):
    """By checkpoint path."""
    return {path: tensor.read() for path, tensor in tensors_of(model).items() if path.startswith(group)}


def stored(source, **config):
    """A checkpoint's parameters as stored, by path."""
    return {path: tensor.read() for path, tensor in open_checkpoint(source, config=config).params.items()}


def assert_same_bits(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for name, array in ours.items():
        assert (array.dtype, array.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert array.tobytes() == theirs[name].tobytes(), name


def assert_close(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=0, atol=atol, equal_nan=False)


def share(array):
    """The largest fraction of `array` that one device holds."""
    return max(shard.data.size for shard in array.addressable_shards) / array.size


def mean_loss(model, batch, **options):
    total, weight = jaxmp.lm_loss(model, batch, **options)
    return total / weight


def texts(out):
    return [ids[:length].tolist() for ids, length in zip(out.ids, out.lengths, strict=True)]


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry whenever XLA compiles a program. Trying an option is none."""
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration") and details["fun_name"] != "jit(_try_option)":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run(command, *arguments, code=0, **options):
    """Run a command in this process. An exception that would print a traceback fails the test."""
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def convert(*arguments, code=0):
    return run(convert_command, *arguments, code=code)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def logged(run):
    return read_lines(run / "metrics.jsonl")


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def with_random_adapters(model):
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.PathContains("lora"))):
        if path[-1] == "b":
            values = np.random.default_rng(0).normal(0, 0.2, variable.shape).astype(np.float32)
            variable.set_value(jax.device_put(values, variable.get_value().sharding))
    return model


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def examples_of(task, model, data, split="train", cache=None):
    return task.read([Path(data)], split, Reading(model, cache, Hosts()))


def whole_batch(examples):
    return examples.batch(np.arange(len(examples)), np.arange(len(examples)), None)


def word_pieces(folder):
    """A tokenizer like BERT's, of 40 ids."""
    words = "the a in and it was cat old train music slept stopped played garden night rain nobody knew why of middle"
    words += " film is warm dull story great ending bad good . , 0 1 2"
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.split()]))
    return jaxmp.load_tokenizer(folder / "vocab.txt")


def chat_tokenizer(folder, template, **config):
    """A folder with a byte-level tokenizer of the Hub's kind, which fits the reference LLaMAs' 384 rows."""
    import tokenizers

    model = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<|start|>", "<|end|>"]
    model.train_from_iterator([*TEXTS, "user assistant system tool"], 330, 1, False, specials)
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    return folder


SMALL_FORECAST = {
    "input_length": 24,
    "horizon": 6,
    "backbone_layers": 1,
    "patch_length": 8,
    "stride": 4,
    "reprogramming_heads": 2,
    "reprogramming_width": 8,
    "prototypes": 12,
}


def write_series(path, rows=200):
    """Two noisy hourly waves, in very different units."""
    hours = np.arange(rows)[:, None]
    values = np.sin(2 * np.pi * hours / [12, 8]) + np.random.default_rng(0).normal(0, 0.05, (rows, 2))
    dates = np.datetime64("2024-01-01T00:00") + hours[:, 0] * np.timedelta64(1, "h")
    lines = [f"{date},{a / 100},{5000 + 300 * b}" for date, (a, b) in zip(dates, values, strict=True)]
    path.write_text("\n".join(["date,load,price", *lines]))
    return path
