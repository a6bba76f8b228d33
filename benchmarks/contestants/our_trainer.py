"""jaxmp's side of the fine-tuning races: what `jaxmp train --task seq2seq` and `--task dpo` run."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import peak_memory
from benchmarks.jobs import FineTuning
from jaxmp.cli.startup import set_up_jax

_IGNORED = -100


def preferences(job: FineTuning) -> list[dict[str, str]]:
    """Each source's own target is chosen, and the one before it is rejected."""
    sources, targets = job.read_texts()
    return [
        {"prompt": f"{source.strip()}\nTL;DR:", "chosen": f" {targets[number]}", "rejected": f" {targets[number - 1]}"}
        for number, source in enumerate(sources)
        if len(source) < 2000  # so that none is truncated, which TRL does at the other end
    ]


def write_examples(job: FineTuning) -> Result:
    """For the peers: the examples that `train` will see, in its order. For DPO they are texts, and otherwise ids."""
    set_up_jax(keep_gpu_compiler=False)
    import jaxmp
    from jaxmp.data.sources import as_paths
    from jaxmp.sharding.hosts import Hosts
    from jaxmp.tasks.base import Reading
    from jaxmp.training.feed import shuffled

    def in_order(count: int) -> list[int]:
        examples_of_step = shuffled(count, job.batch, job.seed)
        return [index for step in range(job.steps) for index in examples_of_step(step)]

    reading = Reading(jaxmp.load(job.model), None, Hosts())
    examples: list[dict]
    if job.dpo:
        records = preferences(job)
        examples = [records[index] for index in in_order(len(records))]
        with as_paths(examples) as files:
            seen = jaxmp.tasks.DPO().read(files, "train", reading).layout.pairs
    else:
        pairs = jaxmp.tasks.Seq2Seq().read([Path(job.data)], "train", reading).trained.pairs
        seen = [pairs[index] for index in in_order(len(pairs))]
        examples = [
            {"input_ids": [*pair.context, *pair.answer], "labels": [*[_IGNORED] * len(pair.context), *pair.answer]}
            for pair in seen
        ]
    Path(job.examples).write_text(json.dumps(examples))
    return {
        "tokens": sum(len(pair.context) + len(pair.answer) for pair in seen),
        "labelled": sum(len(pair.answer) for pair in seen),
    }


def train(job: FineTuning) -> Result:
    set_up_jax(keep_gpu_compiler=False)
    import jax

    import jaxmp

    jax.config.update("jax_enable_compilation_cache", False)
    model = jaxmp.load(job.model)
    task, data = (jaxmp.tasks.DPO(), preferences(job)) if job.dpo else (jaxmp.tasks.Seq2Seq(), job.data)
    ends: list[float] = []
    losses: list[float] = []
    compilations = [0]  # in each step, the last of which is under way

    def count_compilation(event: str, seconds: float, **details: str | int) -> None:
        trying_an_option = details.get("fun_name") == "jit(_try_option)"
        if event.endswith("backend_compile_duration") and not trying_an_option:
            compilations[-1] += 1

    def note_end_of_step(row: dict[str, float]) -> None:
        ends.append(time.perf_counter() - start)
        losses.append(row["loss"])
        compilations.append(0)

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    optimizer = jaxmp.AdamW(job.learning_rate, weight_decay=job.weight_decay, clip=job.clip)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        task.train(
            model,
            data,
            out=out,
            steps=job.steps,
            batch_size=job.batch,
            seed=job.seed,
            optimizer=optimizer,
            callbacks=[note_end_of_step],
            log_interval=1,
            save_interval=job.steps,  # so only after the clock has stopped
            progress=False,
        )
    return {"ends": ends, "losses": losses, "compilations": compilations[: job.steps], "memory": peak_memory()}
