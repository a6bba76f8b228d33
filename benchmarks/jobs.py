"""The work that the speed benchmark gives its contestants, and who contests each piece."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

SMOL, RATE, DECAY = "HuggingFaceTB/SmolLM2-135M", 1e-5, 0.01
MAXTEXT = "Training as MaxText does, which publishes 90,880 tokens/s on 8 H100s"
# Changes to Mixtral: 238 million parameters, of which a token uses 50 million.
SMALL_SPARSE = {"num_layers": 4, "hidden_size": 512, "num_heads": 8, "mlp_size": 1024, "num_experts": 32}
Settings = dict[str, bool | int | float | str]


@dataclass(frozen=True)
class Job:
    """AdamW steps on `batch` x `length` tokens; or with `new_tokens`, continuing them."""

    model: str = SMOL  # a Hub name or a folder; or a preset, with random weights and the `changes`
    changes: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    param_dtype: str = "float32"  # of random weights
    lora_rank: int = 0  # on all the linear layers of the blocks
    batch: int = 4
    length: int = 256
    target_length: int = 0  # of an encoder-decoder's labels
    prefix_length: int = 0  # of GLM's bidirectional context
    new_tokens: int = 0
    beams: int = 1
    prompts: int = 0  # so many of up to `length` tokens, `batch` at a time, each continued to the end of its sentence
    quantize: str | None = None
    data: int = 1  # devices, with FSDP
    split: int = 1  # devices, with tensor parallelism
    stages: int = 1  # devices, as a pipeline
    microbatches: int = 1
    remat: bool | str = False
    packed: bool = False  # as `jaxmp train --task lm` has its rows
    on_gpu: bool = False
    cache: str = ""  # a folder for compilations

    @property
    def ids(self) -> np.ndarray:
        return np.random.default_rng(0).integers(3, 30000, (self.batch, self.length))

    @property
    def training_batch(self) -> dict[str, np.ndarray]:
        ids = self.ids
        arrays = {"input_ids": ids, "labels": ids[:, : self.target_length or None].copy()}
        if self.packed:
            arrays["segment_ids"] = np.broadcast_to(np.arange(self.length) // 1000, ids.shape)
        if self.prefix_length:
            arrays["prefix_length"] = np.full(self.batch, self.prefix_length)
        return arrays

    @property
    def tokens(self) -> int:
        """Or, for a job of many prompts, those."""
        return self.prompts or self.batch * (self.new_tokens or self.length)

    def texts(self, encode: Callable[[str], list[int]]) -> list[list[int]]:
        """The `prompts`: pieces of Python's reference manual, whose lengths are spread evenly on a log scale."""
        ids = encode(" ".join(" ".join(topics.values()).split()))
        random = np.random.default_rng(0)
        lengths = np.geomspace(8, self.length, self.prompts).astype(int)
        starts = random.integers(len(ids) - self.length, size=self.prompts)
        return [ids[start : start + length] for start, length in zip(starts, random.permutation(lengths), strict=True)]

    @property
    def search(self) -> dict[str, int]:
        """Under the names that jaxmp and transformers share."""
        lengths = {"max_new_tokens": self.new_tokens, "min_new_tokens": self.new_tokens}
        return lengths | ({"num_beams": self.beams, "no_repeat_ngram_size": 3} if self.beams > 1 else {})


@dataclass(frozen=True)
class FineTuning:
    """A trainer's run on pairs of texts, with the loss on the targets only."""

    data: str  # train.source, with train.target beside it
    model: str = SMOL
    dpo: bool = False  # whether to prefer each target to another one instead
    batch: int = 8
    steps: int = 12
    seed: int = 0
    learning_rate: float = 1e-4
    weight_decay: float = DECAY
    clip: float = 1.0
    examples: str = ""  # the file in which jaxmp leaves the examples' ids for its peers
    settings: Settings = field(default_factory=dict)  # a peer's own
    on_gpu: bool = False  # in bfloat16; otherwise on the CPU in float32

    def read_texts(self) -> tuple[list[str], list[str]]:
        """The sources and the targets."""
        sources, targets = (
            Path(self.data).with_suffix(suffix).read_text(encoding="utf-8").splitlines()
            for suffix in (".source", ".target")
        )
        return sources, targets


@dataclass(frozen=True)
class Race:
    """Ratios are to the first of the `peers`. `variants` are further runs of jaxmp, with these fields changed.

    `targets` are the least that jaxmp's speed should be, over each peer's.
    """

    title: str
    job: Job
    peers: tuple[str, ...]
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)


def cpu_races() -> dict[str, Race]:
    prompt = Job(batch=1, length=32, new_tokens=64)
    beams = replace(prompt, beams=5)
    engines = "transformers", "CTranslate2"
    many = Job(prompts=256, batch=32, length=128, new_tokens=64)
    quantized = {kind: {"quantize": kind} for kind in ("int8", "nf4")}
    narrow = {"num_layers": 8, "hidden_size": 512, "num_heads": 8, "num_kv_heads": 8}
    variants = {'remat="projections"': {"remat": "projections"}, "warm cache": {"cache": "warm"}}
    # PyTorch's stages cannot share a tied matrix.
    staged = Job("smollm2-135m", {"tie_embeddings": False}, batch=8, stages=2, microbatches=4)
    pipelines = "pipelining, 1F1B", "pipelining, interleaved"
    return {
        "train": Race("Training", Job(), ("transformers", "products alone"), variants),
        "bfloat16": Race("Training", Job(dtype="bfloat16"), ("transformers", "torch.compile", "products alone")),
        "split": Race("Training at model=2", Job("smollm2-135m", narrow, split=2), ("DTensor",)),
        "stages": Race("Training at stage=2", staged, pipelines, targets=dict.fromkeys(pipelines, 1.5)),
        "sparse": Race("Training", Job("mixtral-8x7b", SMALL_SPARSE), ("transformers",), targets={"transformers": 1.5}),
        "greedy": Race("Greedy", prompt, ("transformers", "llama.cpp"), quantized, {"llama.cpp": 1.0}),
        "beams": Race("5 beams", beams, engines, targets={"CTranslate2": 1.0}),
        "t5": Race("5 beams", replace(beams, model="google/flan-t5-small"), engines, targets={"CTranslate2": 1.0}),
        "prompts": Race("Prompts, counted in place of tokens", many, ("transformers",), targets={"transformers": 4}),
    }


def gpu_races(count: int) -> dict[str, Race]:
    """Fewer than 4 GPUs get fewer layers, so that the state fits 80 GB."""
    alone = "transformers", "torch.compile"
    races = {}
    for name, preset, layers in (("llama", "llama-2-7b", 32), ("glm", "glm-4-9b", 40)):
        changes = {"num_layers": layers * count // 4} if count < 4 else {}
        train = Job(preset, changes, "bfloat16", batch=count, length=4096, data=count, on_gpu=True)
        prompt = Job(preset, {}, "bfloat16", batch=1, length=32, new_tokens=64, on_gpu=True)
        peers = ("FSDP2", "FSDP2, compiled") if count > 1 else alone
        races[f"{name}-train"] = Race("Training", train, peers, {"packed documents": {"packed": True}})
        races[f"{name}-greedy"] = Race("Greedy", prompt, alone)
        races[f"{name}-beams"] = Race("5 beams", replace(prompt, beams=5), alone[:1])
    if count == 8:
        races["maxtext"] = Race(MAXTEXT, replace(races["llama-train"].job, batch=32), ())
    return races
