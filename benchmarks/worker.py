"""Running one contestant on one job, in a fresh process."""

import dataclasses
import json
import os
import pkgutil
import shutil
import sys
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import WorkerError, run_worker
from benchmarks.jobs import FineTuning, Job

FAILED = "failed"
CONTESTANTS = {
    "jaxmp": "ours:run",
    "products alone": "ours:products_alone",
    "transformers": "pytorch:eager",
    "torch.compile": "pytorch:compiled",
    "DTensor": "pytorch:parallel",
    "FSDP2": "pytorch:parallel",
    "FSDP2, compiled": "pytorch:parallel_compiled",
    "pipelining, 1F1B": "pipelining:one_forward_one_backward",
    "pipelining, interleaved": "pipelining:interleaved",
    "CTranslate2": "engines:ctranslate2",
    "llama.cpp": "engines:llama_cpp",
}
_CONVERTERS = {"CTranslate2": "engines:write_ctranslate2", "llama.cpp": "engines:write_llama_cpp"}


def contest(name: str, job: Job, python: str = sys.executable, limit: float | None = None) -> Result:
    """With "skipped" and the reason in place of the figures, if the contestant is missing, fails or takes too long."""
    return call(CONTESTANTS[name], job, python=python, limit=limit)


def prepared(name: str, job: Job, scratch: Path, limit: float | None = None) -> Job | Result:
    """`job` with its weights in a form that the contestant reads, made once under `scratch`; or why it is skipped."""
    steps = ["ours:write_preset"] * ("/" not in job.model and not Path(job.model).exists())
    for step in filter(None, [*steps, _CONVERTERS.get(name)]):
        folder = scratch / f"{abs(hash((step, job.model, str(job.changes))))}"
        if not folder.exists() and (skipped := call(step, job, folder, limit=limit)):
            shutil.rmtree(folder, ignore_errors=True)  # the next contestant must not take it for whole
            return skipped
        job = dataclasses.replace(job, model=str(folder))
    return job


def call(
    function: str, job: Job | FineTuning, *arguments: object, python: str = sys.executable, limit: float | None = None
) -> Result:
    """What `function`, as "module:name" in `benchmarks.contestants`, returns in a fresh process."""
    try:
        return run_worker(*encode_call(function, job), *arguments, python=python, limit=limit)
    except WorkerError as error:  # such as too little memory. The others' figures still count.
        print(error, file=sys.stderr)
        return {"skipped": FAILED}


def encode_call(function: str, job: Job | FineTuning) -> list[str]:
    """The arguments of `run_worker` or `start_worker` that call `function` with `job`."""
    return ["benchmarks.worker", function, type(job).__name__, json.dumps(dataclasses.asdict(job))]


if __name__ == "__main__":
    _, _, function, kind, fields, *arguments = sys.argv
    job = {"Job": Job, "FineTuning": FineTuning}[kind](**json.loads(fields))
    if not job.on_gpu:
        os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    try:
        result = pkgutil.resolve_name(f"benchmarks.contestants.{function}")(job, *arguments)
    except ModuleNotFoundError as error:
        result = {"skipped": f"{error.name} is not installed"}
    print(json.dumps(result))
