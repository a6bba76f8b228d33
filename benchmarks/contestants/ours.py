"""jaxmp; and what its training would cost if it were only its weights' matrix products."""

import dataclasses
import json
import math
import os
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.contestants import Result, time_training, timed, timed_once
from benchmarks.harness import pause
from benchmarks.jobs import DECAY, RATE, FineTuning, Job
from jaxmp.cli.devices import offer_cpu_devices
from jaxmp.cli.startup import set_up_jax

if TYPE_CHECKING:
    from jaxmp.models.base import Model

_NO_GPU = {"skipped": "JAX has no GPU: install the extra cuda12 or cuda13"}


def run(job: Job) -> Result:
    set_up_jax(keep_gpu_compiler=False)
    import jax
    import optax

    import jaxmp

    offer_cpu_devices(job.data * job.split * job.stages)
    if job.cache:
        os.environ["XDG_CACHE_HOME"] = job.cache
    else:
        jax.config.update("jax_enable_compilation_cache", False)
    mesh, ids = jaxmp.make_mesh(job.data, job.split, stage=job.stages), job.ids
    if job.on_gpu and mesh.devices.flat[0].platform != "gpu":
        return _NO_GPU
    batch = job.training_batch
    if job.new_tokens:
        model = jaxmp.load(job.model, mesh=mesh, dtype=job.dtype, param_dtype=job.dtype, quantize=job.quantize)
        if job.prompts:
            result = timed_once(lambda: _continue_each(model, job))
        else:
            result = timed(lambda: jaxmp.generate(model, ids, **job.search).ids.tolist())
    else:
        model = jaxmp.load(job.model, mesh=mesh, dtype=job.dtype, fsdp=job.data > 1, remat=job.remat)
        step = jaxmp.train_step(model, optax.adamw(RATE, weight_decay=DECAY), microbatches=job.microbatches)
        result = timed(lambda: float(step(batch)["loss"]))
    return _with_device_memory(result)


def train_preset(job: Job, memory_limit: str) -> Result:
    """Train random weights. `memory_limit` is the bytes that JAX has when the process is alone on the GPU."""
    set_up_jax(keep_gpu_compiler=False)
    import jax
    import optax
    from flax import nnx

    from jaxmp import add_lora, init, train_step
    from jaxmp.models import preset

    config, batch = preset(job.model, **job.changes), job.training_batch
    pause()  # before JAX initialises its backend, which preallocates GPU memory
    if job.on_gpu and jax.default_backend() != "gpu":
        return _NO_GPU
    _override_memory_limit(int(memory_limit))
    model = init(config.build, dtype=job.dtype, param_dtype=job.param_dtype)
    if job.lora_rank:
        add_lora(model, job.lora_rank, targets="all")
    jax.block_until_ready(nnx.state(model))

    def create_step() -> Callable[[], jax.Array]:
        step = train_step(model, optax.adamw(RATE, weight_decay=DECAY))
        return lambda: step(batch)["loss"]

    return _with_device_memory(time_training(create_step))


def _override_memory_limit(limit: int) -> None:
    """Make `runner="auto"` choose as it does with the whole GPU, although this process has only a fraction of it."""
    import jax

    get_stats = jax.Device.memory_stats

    def get_stats_with_limit(device: jax.Device) -> dict[str, int] | None:
        stats = get_stats(device)
        return stats and stats | {"bytes_limit": limit}

    jax.Device.memory_stats = get_stats_with_limit


def _with_device_memory(result: Result) -> Result:
    import jax

    stats = jax.devices()[0].memory_stats()
    return result | ({"memory": stats["peak_bytes_in_use"]} if stats else {})


def _continue_each(model: "Model", job: Job) -> list[list[int]]:
    """As `jaxmp generate --input` does."""
    from jaxmp.decoding.decoder import Decoder
    from jaxmp.decoding.queue import continue_each
    from jaxmp.options.decoding import DecodingOptions

    encode = model.tokenizer.encode
    decoder = Decoder(model, DecodingOptions(max_new_tokens=job.new_tokens, eos_token_id=encode(".")))
    prompts = [decoder.read({"input_ids": [ids]}) for ids in job.texts(encode)]
    found = {number: out for ended in continue_each(decoder, prompts, job.batch) for number, out in ended.items()}
    return [out.ids[0, : out.lengths[0]].tolist() for _, out in sorted(found.items())]


def products_alone(job: Job) -> Result:
    """Three products a weight, each at the speed of XLA's bare one for the MLP."""
    set_up_jax(keep_gpu_compiler=False)
    import jax

    from jaxmp.converters.source import open_checkpoint
    from jaxmp.kernels.matmul.api import matmul

    params = open_checkpoint(job.model, headers_only=True).params
    weights, weight = (
        sum(math.prod(tensor.shape) for tensor in params.values()),
        params["params.layers.0.mlp.up.weight"],
    )
    x, w = (jax.numpy.ones(shape, job.dtype) for shape in ((job.tokens, weight.shape[1]), weight.shape))
    product = jax.jit(lambda x, w: matmul(x, w))
    seconds = timeit.repeat(lambda: product(x, w).block_until_ready(), number=10, repeat=20)
    return {"seconds": statistics.median(seconds) / 10 * 3 * weights / w.size}


def write_preset(job: Job, folder: str) -> Result:
    """Random weights of a released shape, in a form that every contestant reads."""
    set_up_jax(keep_gpu_compiler=False)
    import jaxmp
    from jaxmp.checkpoint.weights import tensors_of
    from jaxmp.converters.checkpoint import Checkpoint
    from jaxmp.converters.convert import plan_export

    config = jaxmp.models.preset(job.model).replace(**job.changes)
    tensors = tensors_of(jaxmp.init(config.build, param_dtype="bfloat16"))
    plan_export(Checkpoint(Path(folder), "jaxmp", config, tensors, None), "hf", 1).write(Path(folder), False, print)
    return {}


def write_preset_with_tokenizer(job: Job, directory: str, data: str) -> Result:
    """As `write_preset`, with a byte-level BPE tokenizer that is trained on the texts of `data`."""
    from tokenizers import ByteLevelBPETokenizer

    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    sources, targets = FineTuning(data).read_texts()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sources + targets, special_tokens=list(special_tokens.values()), show_progress=False)
    token_ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in special_tokens.items()}
    pause()
    write_preset(dataclasses.replace(job, changes=job.changes | token_ids), directory)
    tokenizer.save(str(Path(directory, "tokenizer.json")))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    Path(directory, "tokenizer_config.json").write_text(json.dumps(settings))
    return {}
