"""transformers' LLaMA under `torch.distributed.pipelining`, with a process for each stage."""

import json
import os
import tempfile
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from benchmarks.contestants import Result, timed
from benchmarks.jobs import DECAY, RATE, Job


class Part(torch.nn.Module):
    """Some of the model's layers. The first part has the embedding too, and the last the output layer."""

    def __init__(self, model: LlamaForCausalLM, layers: range) -> None:
        super().__init__()
        body = model.model
        self.embedding = body.embed_tokens if layers.start == 0 else torch.nn.Identity()
        self.rotary = body.rotary_emb
        self.layers = body.layers[layers.start : layers.stop]
        is_last = layers.stop == len(body.layers)
        self.head = torch.nn.Sequential(body.norm, model.lm_head) if is_last else torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x)
        rotation = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=rotation)
        return self.head(x)


def one_forward_one_backward(job: Job) -> Result:
    return _run(job, parts_a_stage=1)


def interleaved(job: Job) -> Result:
    return _run(job, parts_a_stage=2)


def _run(job: Job, parts_a_stage: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (job, Path(folder), parts_a_stage), job.stages)
        results = [json.loads((Path(folder) / f"{rank}.json").read_text()) for rank in range(job.stages)]
    return results[-1] | {"memory": sum(result["memory"] for result in results)}


def _balanced(model: LlamaForCausalLM, count: int) -> list[range]:
    """Equal work for each part: the last has fewer layers, to make up for the output layer."""
    layers = model.model.layers
    head = model.lm_head.weight.numel() / sum(weight.numel() for weight in layers[0].parameters())
    starts = [min(round(part * (len(layers) + head) / count), len(layers) - 1) for part in range(count)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(layers)], strict=True)]


def _loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _rank(rank: int, job: Job, folder: Path, parts_a_stage: int) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // job.stages, 1))
    distributed.init_process_group("gloo", (folder / "store").as_uri(), None, job.stages, rank)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).train()
    count = job.stages * parts_a_stage
    parts = {number: Part(model, layers) for number, layers in enumerate(_balanced(model, count))}
    parts = {number: part for number, part in parts.items() if number % job.stages == rank}
    del model

    stages = [PipelineStage(part, number, count, torch.device("cpu")) for number, part in parts.items()]
    if parts_a_stage == 1:
        schedule = Schedule1F1B(stages[0], job.microbatches, _loss)
    else:
        schedule = ScheduleInterleaved1F1B(stages, job.microbatches, _loss)
    weights = [weight for part in parts.values() for weight in part.parameters()]
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=DECAY, fused=True)
    ids = torch.tensor(job.ids)

    def step() -> float:
        losses: list[torch.Tensor] = []
        inputs = [ids] if rank == 0 else []
        is_last = rank == job.stages - 1
        schedule.step(*inputs, target=ids if is_last else None, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        distributed.barrier()
        return sum(loss.item() for loss in losses) / job.microbatches

    def agreed(go_on: bool) -> bool:
        flag = torch.tensor(int(go_on))
        distributed.broadcast(flag, 0)
        return bool(flag)

    (folder / f"{rank}.json").write_text(json.dumps(timed(step, agreed)))
    distributed.destroy_process_group()
