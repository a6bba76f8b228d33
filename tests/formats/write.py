"""Writes the present format version's folder: `python -m tests.formats.write`. It refuses one that exists.

`expected.npz` holds what the writing release computed: each model's logits, and the losses of the steps that follow
each training checkpoint.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import jaxmp
from jaxmp import models
from jaxmp.checkpoint.format import FORMAT_VERSION
from jaxmp.data.tokenizers.reading import save_tokenizer
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    SMALL_FORECAST,
    TEXTS,
    checkpoint,
    edit_json,
    read_json,
    with_random_adapters,
    word_pieces,
    write_lines,
    write_series,
)

IDS = np.random.default_rng(0).integers(5, 40, (12, 6))
DATA = {"input_ids": IDS, "labels": IDS}
_SIZES = {"vocab_size": 40, "hidden_size": 8, "num_layers": 2, "num_heads": 2, "mlp_size": 12}
CONFIGS = {
    "bert": models.BertConfig(**_SIZES, max_positions=8, pooler=True, num_classes=2, class_names=("no", "yes")),
    "chatglm": models.ChatGLMConfig(**_SIZES),
    "glm": models.GLMConfig(**_SIZES, max_positions=9),
    "glm4": models.GLM4Config(**_SIZES, num_kv_heads=1, sandwich_norm=True),
    "gpt2": models.GPT2Config(**_SIZES, max_positions=8, eos_token_id=3),
    "llama": models.LlamaConfig(**_SIZES, dropout=0.1, rope_scaling={"kind": "llama3", "factor": 8}),
    "t5": models.T5Config(**_SIZES, head_dim=4),
}

# A run knows its task again by a hash of its examples. Each has its model and its file.
TASKS = {
    "lm": (jaxmp.tasks.LM(seq_length=6, holdout=0.2), "gpt2", "text.txt"),
    "seq2seq": (jaxmp.tasks.Seq2Seq(source_length=4, target_length=2), "gpt2", "pairs.jsonl"),
    "classify": (jaxmp.tasks.Classify(prompt="{source}", label_field="target"), "bert", "pairs.jsonl"),
    "forecast": (jaxmp.tasks.Forecast(**SMALL_FORECAST), "llama", "series.csv"),
}
TOKENIZERS = {
    "sentencepiece": GLM_TOKENIZER,
    "tiktoken": checkpoint("llama3-meta-mp2"),
    "json": REFERENCE / "time-llm" / "backbone",
}
TEXT = "The cat [MASK] 小猫<new>."


def logits(model):
    return np.asarray(model(IDS[:2]).logits)


def own_step(model):
    return jaxmp.train_step(model, optax.adamw(1e-2), seed=7)


def trainer(model, out, steps):
    optimizer = jaxmp.AdamW(1e-2, warmup=2)
    options = {"batch_size": 4, "log_interval": 1, "eval_interval": 2, "keep": 1, "seed": 3, "progress": False}
    return jaxmp.Trainer(model, DATA, eval_data=DATA, out=out, steps=steps, optimizer=optimizer, **options)


def train_task(name, out, steps):
    task, source, data = TASKS[name]
    options = {"batch_size": 2, "log_interval": 1, "keep": 1, "progress": False}
    return task.train(jaxmp.load(source), data, out=out, steps=steps, **options)


def write(folder, scratch):
    expected, random = {}, np.random.default_rng(1)
    for name, config in CONFIGS.items():
        model = jaxmp.init(config.build)
        for _, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):  # norms and biases too
            weight[...] += random.normal(0, 0.3, weight.shape).astype(np.float32)
        jaxmp.save(model, folder / name, tokenizer=word_pieces(scratch) if name in ("bert", "gpt2", "llama") else None)
        expected[name] = logits(model)

    model = with_random_adapters(jaxmp.add_prefix(jaxmp.add_lora(jaxmp.load(folder / "llama"), 2), 3))
    jaxmp.save(model, folder / "adapter", adapter_only=True)
    expected["adapter"] = logits(model)

    step = own_step(jaxmp.load(folder / "llama"))
    step(DATA), step(DATA)
    step.save(folder / "step")
    expected["step"] = [float(step(DATA)["loss"]) for _ in range(3)]

    trainer(jaxmp.load(folder / "llama"), folder / "run", 2).fit()
    shutil.rmtree(folder / "run" / "tensorboard")  # its file is named after this machine
    (whole := trainer(jaxmp.load(folder / "llama"), None, 5)).fit()
    expected["run"] = [row["loss"] for row in whole.history]

    with contextlib.chdir(folder):
        Path("text.txt").write_text("\n".join(TEXTS))
        write_lines(Path("pairs.jsonl"), [{"source": text, "target": text.split()[1]} for text in TEXTS])
        write_series(Path("series.csv"), 80)
        for name in TASKS:
            train_task(name, name, 2)
            for made in ("tensorboard", "cache"):
                shutil.rmtree(Path(name, made), ignore_errors=True)
            expected[name] = train_task(name, None, 3)["loss"]
    for name, source in TOKENIZERS.items():
        save_tokenizer(tokenizer := jaxmp.load_tokenizer(source).with_tokens(["<new>"]), folder / name)
        expected[name] = tokenizer.encode(TEXT)

    for manifest in folder.rglob("jaxmp.json"):
        if base := read_json(manifest).get("base"):
            edit_json(manifest, base=base | {"source": Path(base["source"]).name})  # it was this machine's path
    for lock in folder.glob("*/.lock"):
        lock.unlink()
    for note in folder.rglob("commit_success.txt"):  # Orbax names the folder in it
        note.write_text(note.read_text().replace(f"{folder}/", ""))
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    (home := Path(__file__).with_name(f"v{FORMAT_VERSION}")).mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        write(home, Path(temporary))
