"""Selection, first-use validation and fallback, for every operation that has GPU kernels.

Before a program uses a kernel, the kernel runs on a small input beside the reference, and is compiled at its real
shape. Each check runs once in a process, and a pass is recorded in the compilation cache for later processes.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from jaxmp.errors import warn
from jaxmp.internals import get_cudnn_version
from jaxmp.kernels import disk_cache
from jaxmp.kernels.devices import is_present
from jaxmp.kernels.triton_launch import get_triton_versions
from jaxmp.sharding.compiler import compiler_options
from jaxmp.sharding.hosts import Hosts
from jaxmp.sharding.mesh import make_mesh
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.tracing import abstract_array
from jaxmp.types import Device, PyTree

FALLS_BACK = "falls back to"  # in every warning
MISMATCH = "disagrees with the reference on a small input"


@dataclass(frozen=True)
class Implementation[Call]:
    """A kernel. `run` takes one device's arguments, as a pytree. `variant` distinguishes kernels of one `name`."""

    name: str
    run: Callable[[Call], PyTree]
    variant: str = ""


@dataclass(frozen=True)
class Operation[Call]:
    """How an operation's kernels are validated.

    name: the subject of a warning.
    run_reference: the result that a kernel must give.
    make_sample: from a call's shapes, a small call in NumPy arrays that takes the same path through a kernel.
    compute_results: from `run` and a call, the arrays to compare: the output, and any gradients.
    tolerance: for the norm of a difference over that of the reference's result.
    """

    name: str
    run_reference: Callable[[Call], PyTree]
    make_sample: Callable[[Call], Call]
    compute_results: Callable[[Callable[[Call], PyTree], Call], list[jax.Array]]
    tolerance: float


# These are facts about the process's libraries and devices, so they last as long as the process.
_faults: dict[tuple[str, ...], str | None] = {}
_warnings: set[str] = set()


def select_implementation[Call](
    operation: Operation[Call], candidates: Sequence[Implementation[Call]], call: Call, placement: Placement
) -> Implementation[Call] | None:
    """The first of `candidates` that passes validation in every process; or None, for the reference.

    Args:
        operation: what the candidates compute.
        candidates: the kernels that support the call, the fastest first. One that fails causes a warning.
        call: one device's arguments, of which only the shapes and dtypes matter.
        placement: the devices that will run it.
    """
    shapes = jax.tree.map(abstract_array, call)
    selected = None
    failures = []
    for candidate in candidates:
        # In a thread of its own, since this one is in the middle of tracing the model.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_find_fault, operation, candidate, shapes, placement.device).result()
        if is_present(placement.device):  # every process must compile the same program
            fault = next(filter(None, Hosts(placement.mesh).exchange(fault)), None)
        if fault is None:
            selected = candidate
            break
        failures.append(f"{candidate.name} {fault}")
    if failures:
        fallback = "the reference implementation" if selected is None else selected.name
        _warn_once(f"{operation.name} {FALLS_BACK} {fallback}, because {', and '.join(failures)}")
    return selected


def reset_validation() -> None:
    """Forget this process's results, and warn again."""
    _faults.clear()
    _warnings.clear()


def _warn_once(problem: str) -> None:
    if problem not in _warnings:
        _warnings.add(problem)
        warn(
            f"{problem}. Results are the same, but slower. Update JAX, cuDNN and Triton; `jaxmp selftest` checks them."
        )


def _find_fault[Call](
    operation: Operation[Call], candidate: Implementation[Call], shapes: Call, device: Device | None
) -> str | None:
    """What is wrong with `candidate`, in words that follow its name."""
    if not is_present(device):
        return _catch_fault(lambda: _trace(partial(operation.compute_results, candidate.run), shapes))
    assert device is not None
    identity = operation.name, candidate.name, candidate.variant, _describe_environment(device)

    def compile_program(run: Callable[[Call], PyTree], call: Call) -> jax.stages.Compiled:
        options = compiler_options(Placement(make_mesh(devices=[device])), training=True)
        sharding = jax.sharding.SingleDeviceSharding(device)
        program = jax.jit(partial(operation.compute_results, run), in_shardings=sharding, compiler_options=options)
        return program.lower(call).compile()

    def compute_on_host(run: Callable[[Call], PyTree], sample: Call) -> list[np.ndarray]:
        return [np.asarray(x).astype(np.float32) for x in compile_program(run, sample)(sample)]

    def compare_with_reference(sample: Call) -> str | None:
        with ThreadPoolExecutor(1) as thread:
            expected = thread.submit(compute_on_host, operation.run_reference, sample)
            pairs = zip(compute_on_host(candidate.run, sample), expected.result(), strict=True)
        matches = all(np.linalg.norm(x - y) <= operation.tolerance * np.linalg.norm(y) for x, y in pairs)  # NaN fails
        return None if matches else MISMATCH

    def validate() -> str | None:
        """Calls of many shapes share one sample."""
        with ThreadPoolExecutor(1) as thread:
            compiled = thread.submit(compile_program, candidate.run, shapes)
            sample = operation.make_sample(shapes)
            fault = _check_once(
                partial(compare_with_reference, sample), (*identity, "sample", _describe_shapes(sample))
            )
        if fault is None:
            compiled.result()
        return fault

    return _check_once(validate, (*identity, _describe_shapes(shapes)))


def _trace[Call](function: Callable[[Call], list[jax.Array]], shapes: Call) -> None:
    jax.eval_shape(function, shapes)


def _check_once(check: Callable[[], str | None], identity: tuple[str, ...]) -> str | None:
    """The result of `check`, unless a check with this `identity` has run. Only a pass outlives the process."""
    if identity not in _faults:
        has_passed = disk_cache.read_entry(identity) is not None
        _faults[identity] = None if has_passed else _catch_fault(check)
        if not has_passed and _faults[identity] is None:
            disk_cache.write_entry(identity, b"passed")
    return _faults[identity]


def _catch_fault(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # its type depends on whether JAX, XLA or the kernel's library raises it
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"failed ({type(error).__name__}: {first_line[:300]})"


def _describe_shapes(call: object) -> str:
    arrays, structure = jax.tree.flatten(call)
    return f"{structure} {[str(jax.typeof(x)) for x in arrays]}"


@functools.cache
def _describe_environment(device: Device) -> str:
    """Everything besides the call on which a check's result depends."""
    return f"{device.device_kind} {device.client.platform_version} {get_cudnn_version()} {get_triton_versions()}"
