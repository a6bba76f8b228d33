"""The demo: convert a checkpoint, fine-tune it on a mesh beside one device, and generate before and after.

The sample, demo_sample.jsonl, is model-written.
"""

import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import optax
import sentencepiece
from jax.sharding import Mesh

from jaxmp.api import load, load_tokenizer
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.convert import plan_export, plan_import
from jaxmp.converters.source import open_checkpoint
from jaxmp.data.padding import IGNORED, Arrays, pad_rows
from jaxmp.data.tokenizers.messages import Messages
from jaxmp.models import GLMConfig
from jaxmp.models.base import Model
from jaxmp.models.blanks import blank_context, command_id
from jaxmp.nn.building import init
from jaxmp.sharding.mesh import make_mesh
from jaxmp.tasks.complete import complete
from jaxmp.training.step import train_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH_SIZE = 4
_COMPARED_STEPS = 3  # which also run on one device
_SHOWN_QUESTIONS = 2
_SYSTEM = {"role": "system", "content": "Be brief."}

Say = Callable[[str], None]


class _Example(NamedTuple):
    question: str
    answer: str


class DemoResult(TypedDict):
    losses: list[float]
    one_device_losses: list[float]
    prompts: list[str]
    before: list[str]
    after: list[str]


def run_demo(folder: Path, mesh: Mesh, *, offline: bool, steps: int | None, say: Say) -> DemoResult:
    """Work in `folder`, report through `say`, and return the losses and texts."""
    lines = resources.files("jaxmp.tasks").joinpath("demo_sample.jsonl").read_text(encoding="utf-8").splitlines()
    sample = [_Example(**json.loads(line)) for line in lines]
    questions = [example.question for example in sample[:_SHOWN_QUESTIONS]]
    steps = steps or (120 if offline else 12)
    learning_rate = 3e-3 if offline else 3e-4

    say("1. Convert")
    converted = _convert(folder, sample, offline, say)
    model = load(converted, mesh=mesh)
    data = _blank_data(model, sample) if offline else _chat_data(model, sample)

    say("2. Generate before fine-tuning")
    before = _answer(model, questions, offline, say)

    say("3. Fine-tune\n   step   on the mesh   on one device")
    one_device = make_mesh(devices=list(mesh.devices.flat))
    compared = min(_COMPARED_STEPS, steps)
    one_device_losses = list(_train(load(converted, mesh=one_device), data, learning_rate, compared))
    losses = []
    for number, loss in enumerate(_train(model, data, learning_rate, steps), 1):
        losses.append(loss)
        if number <= compared:
            say(f"   {number:4d}{loss:14.5f}{one_device_losses[number - 1]:16.5f}")
        elif number % max(steps // 4, 1) == 0:
            say(f"   {number:4d}{loss:14.5f}")

    say("4. Generate after fine-tuning")
    after = _answer(model, questions, offline, say)
    return DemoResult(losses=losses, one_device_losses=one_device_losses, prompts=questions, before=before, after=after)


def _convert(folder: Path, sample: list[_Example], offline: bool, say: Say) -> Path:
    if offline:
        name = "a tiny GLM with random weights"
        source = open_checkpoint(_write_tiny_glm(folder, sample), config={"num_heads": 6})
    else:
        name = MODEL
        source = open_checkpoint(MODEL)
    converted = folder / "converted"
    plan_import(source).write(converted, False, lambda _: None)
    say(f"   {name}: {source.layout}, {source.split} shard(s), {source.config.num_heads} heads -> Orbax")
    return converted


def _answer(model: Model, questions: list[str], offline: bool, say: Say) -> list[str]:
    prompts: Sequence[str | Messages] = questions if offline else [_chat(question) for question in questions]
    texts = [text.strip() for text in complete(model, prompts, max_new_tokens=32 if offline else 20)]
    for question, text in zip(questions, texts, strict=True):
        say(f"   {question} -> {text!r}")
    return texts


def _train(model: Model, data: Arrays, learning_rate: float, steps: int) -> Iterator[float]:
    """Yields each step's loss. The batches go round the data in order."""
    step = train_step(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate)))
    for number in range(steps):
        batch = {name: np.roll(rows, -number * _BATCH_SIZE, axis=0)[:_BATCH_SIZE] for name, rows in data.items()}
        yield float(step(batch)["loss"])


def _chat(question: str) -> Messages:
    return [_SYSTEM, {"role": "user", "content": question}]


def _chat_data(model: Model, sample: list[_Example]) -> Arrays:
    """The loss covers the answers only."""
    prompts = [model.tokenizer.encode_chat(_chat(example.question)) for example in sample]
    answers = [[*model.tokenizer.encode(example.answer), model.config.eos_token_id[0]] for example in sample]
    ids, real = pad_rows([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    return {"input_ids": ids, "labels": np.where(real & _after(prompts, ids), ids, IGNORED)}


def _blank_data(model: Model, sample: list[_Example]) -> Arrays:
    """Each answer fills the blank after its question. The loss does not shift GLM's labels, so that is done here."""
    tokenizer = model.tokenizer
    sop = command_id(tokenizer, "sop")
    contexts = [blank_context(tokenizer, example.question) for example in sample]
    blanks = [[sop, *tokenizer.encode(example.answer), *model.config.eos_token_id] for example in sample]
    ids, real = pad_rows([context + blank for context, blank in zip(contexts, blanks, strict=True)])
    labels = np.where(real[:, 1:] & _after(contexts, ids)[:, :-1], ids[:, 1:], IGNORED)
    return {"input_ids": ids[:, :-1], "attention_mask": real[:, 1:], "labels": labels}


def _after(prefixes: list[list[int]], ids: np.ndarray) -> np.ndarray:
    """Which of `ids` follow their row's prefix."""
    return np.arange(ids.shape[1]) >= np.array([len(prefix) for prefix in prefixes])[:, None]


def _write_tiny_glm(folder: Path, sample: list[_Example]) -> Path:
    """A random GLM in THUDM/GLM's layout, in two shards, with a tokenizer trained on the sample."""
    vocabulary = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain.from_iterable(sample),
        model_writer=vocabulary,
        model_type="bpe",
        vocab_size=240,
        character_coverage=1.0,
        minloglevel=2,
    )
    (folder / "cog-pretrain.model").write_bytes(vocabulary.getvalue())
    config = GLMConfig(vocab_size=256, hidden_size=96, num_layers=2, num_heads=6, max_positions=65)
    tokenizer = load_tokenizer(folder / "cog-pretrain.model")
    checkpoint = Checkpoint(folder, "jaxmp", config, tensors_of(init(config.build)), tokenizer)
    plan_export(checkpoint, "glm", 2).write(folder / "glm", False, lambda _: None)
    return folder / "glm"
