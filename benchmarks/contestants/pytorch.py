"""transformers: eager, compiled, and over several processes."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from benchmarks.contestants import Result, time_training, timed, timed_once
from benchmarks.harness import pause
from benchmarks.jobs import DECAY, RATE, Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NO_GPU = {"skipped": "PyTorch has no GPU"}
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def eager(job: Job, compile: bool = False) -> Result:
    if job.on_gpu and DEVICE != "cuda":
        return _NO_GPU
    model, ids = _load(job).to(DEVICE), torch.tensor(job.ids, device=DEVICE)
    if not job.new_tokens:
        return _measured(_step(torch.compile(model) if compile else model, job, ids))
    if job.prompts:
        return timed_once(lambda: _in_batches(model, job))
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, **job.search}
    options |= {"cache_implementation": "static"} if compile else {}  # on a GPU, transformers then compiles the step
    return _measured(lambda: model.generate(ids, **options)[:, -job.new_tokens :].tolist())


def _in_batches(model: PreTrainedModel, job: Job) -> list[list[int]]:
    """The job's prompts in their order, padded on the left."""
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts, (end,) = job.texts(tokenizer.encode), tokenizer.encode(".")
    answers = []
    for start in range(0, len(prompts), job.batch):
        batch = tokenizer.pad({"input_ids": prompts[start : start + job.batch]}, return_tensors="pt").to(DEVICE)
        out = model.generate(**batch, do_sample=False, max_new_tokens=job.new_tokens, eos_token_id=end)
        for row in out[:, batch["input_ids"].shape[1] :].tolist():
            answers.append(row[: row.index(end)] if end in row else row)
    return answers


def compiled(job: Job) -> Result:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:  # cold, as jaxmp is
        return eager(job, compile=True)


def train_preset(job: Job, compile: bool = False) -> Result:
    """Train random weights. `compile` applies to each block and to the loss, and prefers cuDNN's attention."""
    config = _convert_config(job)
    model_class = _get_model_class(config)
    if job.lora_rank:
        import peft
    pause()
    if job.on_gpu and DEVICE != "cuda":
        return _NO_GPU

    options = {"experts_implementation": "grouped_mm"} if getattr(config, "num_experts", 0) else {}
    with torch.device(DEVICE):
        model = model_class.from_config(config, dtype=getattr(torch, job.param_dtype), **options)
    trained = model
    if job.lora_rank:
        lora = peft.LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear")
        trained = peft.get_peft_model(model, lora)
    if compile:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    batch = {name: torch.tensor(array, device=DEVICE) for name, array in job.training_batch.items()}
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if compile else contextlib.nullcontext():
        return _with_device_memory(time_training(lambda: _create_step(trained, job, **batch)))


def train_preset_compiled(job: Job) -> Result:
    return train_preset(job, compile=True)


def _convert_config(job: Job) -> PreTrainedConfig:
    """The preset's config.json, as an export writes it."""
    from jaxmp.converters.names import dialect_for
    from jaxmp.models import preset

    config = preset(job.model, **job.changes)
    return AutoConfig.for_model(**dialect_for(config, "hf").write_config(config, 1))


def parallel_compiled(job: Job) -> Result:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        return parallel(job, compile=True)


def parallel(job: Job, compile: bool = False) -> Result:
    """DTensor's tensor parallelism, or FSDP2, with a process for each device."""
    if job.on_gpu and DEVICE != "cuda":
        return _NO_GPU
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (job, Path(folder), compile), job.data * job.split)
        results = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    memory = (sum if DEVICE == "cpu" else max)(result["memory"] for result in results)
    return results[0] | {"memory": memory, "answer": sum(result["answer"] for result in results) / len(results)}


def _rank(rank: int, job: Job, folder: Path, compile: bool) -> None:
    size = job.data * job.split
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // size, 1))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", (folder / "store").as_uri(), None, size, rank
    )
    mesh, model = distributed.init_device_mesh(DEVICE, (size,)), _load(job)
    for layer in model.model.layers if compile else ():
        layer.compile()
    if job.data > 1:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(getattr(torch, job.dtype)))
    else:
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        plan: dict[str, Any] = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
        plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model.to(DEVICE), mesh, plan)
        if model.config.tie_word_embeddings:
            model.lm_head.weight = model.model.embed_tokens.weight

    def agreed(go_on: bool) -> bool:
        flag = torch.tensor(int(go_on), device=DEVICE)
        distributed.broadcast(flag, 0)
        return bool(flag)

    ids = torch.tensor(job.ids[rank % job.data :: job.data], device=DEVICE)
    (folder / f"{rank}.json").write_text(json.dumps(_measured(_step(model, job, ids), agreed)))
    distributed.destroy_process_group()


def _get_model_class(config: PreTrainedConfig) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _load(job: Job) -> Any:
    kind = _get_model_class(AutoConfig.from_pretrained(job.model))
    return kind.from_pretrained(job.model, dtype=getattr(torch, job.dtype) if job.new_tokens else torch.float32)


def _create_step(model: Any, job: Job, input_ids: torch.Tensor, labels: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A training step that returns its loss without waiting for it."""
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, RATE, weight_decay=DECAY, fused=job.split == 1 or None)
    dtype = getattr(torch, job.dtype)

    def step() -> torch.Tensor:
        with torch.autocast(DEVICE, dtype, enabled=parameters[0].dtype != dtype):
            loss = model(input_ids=input_ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _step(model: Any, job: Job, ids: torch.Tensor) -> Callable[[], float]:
    step = _create_step(model, job, ids, ids)
    return lambda: step().item()


def _measured(*arguments: Any) -> Result:
    return _with_device_memory(timed(*arguments))


def _with_device_memory(result: Result) -> Result:
    return result | ({"memory": torch.cuda.max_memory_allocated()} if DEVICE == "cuda" else {})
