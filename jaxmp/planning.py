"""`plan`: where a preset or a config becomes a job for `analysis` to compile."""

import dataclasses
import inspect
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.judge import Progress, plan_given, plan_search
from jaxmp.analysis.options import Options
from jaxmp.analysis.plan_report import Plan
from jaxmp.analysis.target import Target, read_target
from jaxmp.analysis.workload import Build, default_optimizer
from jaxmp.converters.fresh import open_config
from jaxmp.dtypes import float_dtype, get_auto_dtype, is_auto, resolve_dtype
from jaxmp.errors import JaxmpError, unknown, whole_number
from jaxmp.gpus import Hardware, read_gpus
from jaxmp.models import BertConfig, ChatGLMConfig, GLMConfig, T5Config
from jaxmp.models.config import Config
from jaxmp.nn.building import blueprint
from jaxmp.nn.setup import Setup
from jaxmp.quantization import NOT_QUANTIZED, check_kind
from jaxmp.sharding.mesh import KNOWN_AXES, mesh_shape
from jaxmp.sharding.rules import RuleChanges
from jaxmp.training.batch import check_microbatch_count, to_arrays
from jaxmp.training.loss import lm_loss
from jaxmp.training.result import LossFn
from jaxmp.training.runner import check_runner
from jaxmp.types import Batch, PyTree

_OPTIONS = [field.name for field in dataclasses.fields(Options) if field.name not in KNOWN_AXES]
_ONLY_IN_TRAINING = ("shard_optimizer", "offload", "remat", "microbatches", "lora_rank", "runner")


def plan(
    model: str | os.PathLike[str] | Config | Build,
    *,
    gpus: str | None = None,
    batch_size: int = 8,
    seq_length: int = 512,
    target_length: int = 128,
    mesh: Mesh | AbstractMesh | Mapping[str, int] | None = None,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
    config: Mapping[str, object] | None = None,
    loss_fn: LossFn | None = None,
    batch: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    trainable: nnx.filterlib.Filter = None,
    rules: RuleChanges = None,
    compiler: str | None = None,
    progress: bool = False,
    lora_targets: str | Sequence[str] | None = None,
    gpus_per_node: int | None = None,
    network_gbps: float | None = None,
    gpu_tflops: float | None = None,
    gpu_bandwidth: float | None = None,
    gpu_link: float | None = None,
    frozen: Mapping[str, str | os.PathLike[str] | Config | Build] | None = None,
    **options: object,
) -> Plan:
    """Whether training fits on `gpus`, such as "8xA100-80GB", from the compiled step. It needs no weights and no GPU.

    model: a preset's name, a config or its file, a checkpoint or a Hub name (with `config` to change fields), or
        the `build` of any NNX model.
    gpus: by default, this machine's devices.
    mesh: a mesh, or {"data": 2, "model": 4}. With it, exactly the `options` given are judged: those of `load` and
        `train_step`, and `lora_rank`. Without it, the mesh and the memory options not given are searched, in 16 bits.
        dtype="auto" is bfloat16 if `gpus` support it, and otherwise float32.
    max_new_tokens: plan generation after a prompt of `seq_length`, in place of training.
    target_length: the length of T5's decoder.
    loss_fn, batch, optimizer: for other jobs than `lm_loss` with AdamW on a batch of ids.
    frozen: the further models that `loss_fn` takes, each given as `model` is. They get the same options.
    compiler: "gpu" or "cpu". By default the GPU compiler, if it is installed.
    progress: name each compilation on standard error.
    lora_targets: the `targets` of `add_lora`.
    gpus_per_node, network_gbps: the cluster. By default a node has 8 GPUs, and 200 gigabits a second for each.
    gpu_tflops, gpu_bandwidth, gpu_link: a card's dense 16-bit rate, and its GB/s to memory and to a neighbour.
    """
    generating = max_new_tokens is not None
    fixed = _checked_options(options, generating, gpus)
    source = _config_or_build(model, config)
    if not generating and num_beams != 1:
        raise JaxmpError("num_beams is for generation. Give max_new_tokens too.")
    if lora_targets is not None and fixed.get("lora_rank") is None:
        raise JaxmpError("lora_targets needs lora_rank (--lora-rank).")
    if frozen and (generating or loss_fn is None):
        raise JaxmpError("frozen is for training with a loss_fn that takes those models. Give one, or leave it out.")
    has_own_batch = batch is not None
    if batch is None and generating:
        batch = {"input_ids": _ids(batch_size, "seq_length", seq_length)}
    elif batch is None:
        batch = _training_batch(source, batch_size, seq_length, target_length)

    work = CountedWorkload(
        source.build if isinstance(source, Config) else source,
        to_arrays(batch),
        loss_fn=loss_fn or lm_loss,
        optimizer=optimizer or default_optimizer(),
        trainable=trainable,
        rules=rules,
        lora={} if lora_targets is None else {"targets": lora_targets},
        generation={"max_new_tokens": max_new_tokens, "num_beams": num_beams} if generating else None,
        frozen={name: _build_of(other) for name, other in (frozen or {}).items()},
    )
    work.check()
    given = Options().changed(fixed)
    check_microbatch_count(work.rows, given.microbatches)
    hardware = Hardware(
        gpus_per_node=gpus_per_node,
        network_gbps=network_gbps,
        gpu_tflops=gpu_tflops,
        gpu_bandwidth=gpu_bandwidth,
        gpu_link=gpu_link,
    )
    target = read_target(gpus, compiler, hardware)

    def announce(text: str) -> None:
        if progress:
            print(text, file=sys.stderr)

    if mesh is None:
        found = plan_search(work, target, {"dtype": target.gpu.half, **fixed}, announce)
    else:
        found = plan_given(work, target, given.changed(_mesh_sizes(mesh, target)), announce)
    complete_flags = found.flags
    if "dtype" not in fixed:  # `flags` has what was given or chosen, and `command` also this function's default
        found = dataclasses.replace(found, flags=complete_flags.replace(" --dtype float32", ""))
    is_usual_job = not generating and loss_fn is None and not has_own_batch
    if not is_usual_job or not isinstance(model, str | os.PathLike) or not isinstance(source, Config):
        return found
    words = ["jaxmp", "train", *_job_flags(source, seq_length, target_length), "--model", os.fspath(model)]
    for name, value in (config or {}).items():
        words += ["--config", f"{name}={json.dumps(value, default=vars)}"]
    if lora_targets is not None:
        words += ["--lora-targets", lora_targets if isinstance(lora_targets, str) else ",".join(lora_targets)]
    words += ["--data", "DATA", "--out", "OUT", "--batch-size", str(batch_size)]
    return dataclasses.replace(found, command=f"{shlex.join(words)} {complete_flags}")


def _job_flags(config: Config, length: int, target_length: int) -> list[str]:
    """The family's usual task, with the plan's lengths."""
    if isinstance(config, T5Config):
        return ["--task", "seq2seq", "--source-length", str(length), "--target-length", str(target_length)]
    task = "lm"
    if isinstance(config, BertConfig):
        task = "classify"
    elif isinstance(config, GLMConfig | ChatGLMConfig):
        task = "infill"
    return ["--task", task, "--seq-length", str(length)]


def plan_for_training(
    config: Config,
    batch_size: int,
    lengths: tuple[int, int],
    job: Callable[[Batch], Mapping[str, Any]],
    fixed: Mapping[str, object],
    progress: Progress,
) -> Plan:
    """The first choice that fits this job's own devices, for `jaxmp train --mesh auto`.

    `lengths` are those of an example and of T5's decoder. `job` gives the other fields of the `Workload`, from a
    batch of such examples.
    """
    length, target_length = lengths
    limit = blueprint(config.build, Setup()).position_limit
    if limit:  # the tasks shorten their default lengths to it
        length = min(length, limit)
    batch = _training_batch(config, batch_size, length, target_length)
    if isinstance(config, BertConfig):  # its masked-token head is about the largest that it can have
        config = config.replace(lm_head=True)
    return plan_search(CountedWorkload(config.build, **job(batch)), read_target(None), fixed, progress, flags_only=True)


def _config_or_build(
    model: str | os.PathLike[str] | Config | Build, changes: Mapping[str, object] | None
) -> Config | Build:
    if isinstance(model, str | os.PathLike):
        return open_config(model, changes)[0]
    is_build = callable(model) and not isinstance(model, nnx.Module)
    if changes or not (is_build or isinstance(model, Config)):
        raise JaxmpError("plan takes a model's name, its config or its build function; config= goes only with a name.")
    return model


def _build_of(model: str | os.PathLike[str] | Config | Build) -> Build:
    source = _config_or_build(model, None)
    return source.build if isinstance(source, Config) else source


def _training_batch(source: Config | Build, rows: int, length: int, target_length: int) -> Batch:
    ids = _ids(rows, "seq_length", length)
    targets = _ids(rows, "target_length", target_length)
    return {"input_ids": ids, "labels": targets if isinstance(source, T5Config) else ids}


def _ids(rows: int, option: str, length: int) -> np.ndarray:
    return np.zeros((whole_number("batch_size", rows), whole_number(option, length)), np.int32)


def _checked_options(options: Mapping[str, Any], generating: bool, gpus: str | None) -> dict[str, object]:
    """The options that are given. None leaves one to its default, or to the search."""
    fixed = {name: value for name, value in options.items() if value is not None}
    for name, value in fixed.items():
        if name not in _OPTIONS:
            parameters = inspect.signature(plan).parameters.values()
            keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
            raise unknown("option of plan", name, _OPTIONS + keywords)
        if generating and name in _ONLY_IN_TRAINING:
            raise JaxmpError(f"{name} is an option of training, not of generation. Leave it out.")
        if name == "dtype":
            fixed[name] = _resolve_target_dtype(value, gpus).name
        elif name == "param_dtype":
            fixed[name] = float_dtype(value, name).name
        elif name in ("microbatches", "lora_rank"):
            whole_number(name, value)
        elif name == "runner":
            check_runner(value)
    if check_kind(options.get("quantize")) == NOT_QUANTIZED:
        del fixed["quantize"]
    return fixed


def _resolve_target_dtype(dtype: DTypeLike, gpus: str | None) -> np.dtype:
    """Resolve "auto" against the card that `gpus` names, or without `gpus`, against this machine's devices."""
    if is_auto(dtype) and gpus is not None:
        gpu, _ = read_gpus(gpus)
        return get_auto_dtype(gpu.supports_bfloat16)
    return resolve_dtype(dtype, jax.devices())


def _mesh_sizes(mesh: object, target: Target) -> dict[str, int]:
    """The size of every mesh axis. One of -1 takes the devices that the others leave."""
    given = getattr(mesh, "shape", mesh)
    if not isinstance(given, Mapping) or given.keys() - set(KNOWN_AXES):
        raise JaxmpError(
            f'mesh must be a mesh, or its sizes, as in {{"data": 2, "model": 4}}, not {mesh!r}. '
            f"A plan knows the axes {', '.join(KNOWN_AXES)}."
        )
    filling = next((axis for axis in KNOWN_AXES if given.get(axis) == -1), None)
    sizes = dict.fromkeys(KNOWN_AXES, 1)
    for axis, size in given.items():
        if axis != filling:
            sizes[axis] = whole_number(f"The mesh's {axis} size", size)
    if filling is not None:
        sizes[filling] = max(target.count // math.prod(sizes.values()), 1)

    needed = math.prod(sizes.values())
    if needed > target.count:
        name = ",".join(f"{axis}={size}" for axis, size in mesh_shape(sizes).items())
        raise JaxmpError(f"{name} needs {needed} devices, but the plan is for {target}. Change one of them.")
    return sizes
