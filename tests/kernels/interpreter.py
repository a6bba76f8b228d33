"""Runs the Triton kernels on CPU devices, in Triton's interpreter, which takes PyTorch tensors."""

import contextlib
import functools
import pkgutil
import threading

import jax
import numpy as np
import pytest

from jaxmp.kernels import devices, disk_cache, dispatch, triton_launch
from jaxmp.kernels.attention import api as attention
from jaxmp.kernels.grouped_matmul import api as grouped_matmul
from jaxmp.kernels.norm import api as norm
from jaxmp.nn.attention import layer
from jaxmp.nn.experts.dispatch import _on_mesh

torch = pytest.importorskip("torch")
interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the compiled kernels")

_lock = threading.Lock()  # the interpreter patches `triton.language`, and each device calls it from its own thread
_make_interpreted = functools.cache(interpreter.InterpretedFunction)


def _call_device_function(function, *arguments, **keywords):
    """Triton's own call leaves `triton.language` patched, after which this process could compile no kernel."""
    scope = interpreter._patch_lang(function.fn)
    try:
        return _make_interpreted(function.fn).rewrite()(*arguments, **keywords)
    finally:
        scope.restore()


def _run_on_host(kernel, names, outputs, grid, options, *arrays):
    inputs = {name: torch.from_numpy(np.array(x)) for name, x in zip(names, arrays, strict=True)}
    # NaN shows an entry that the kernel does not write.
    results = [torch.from_numpy(np.full(x.shape, np.nan, x.dtype)) for x in jax.tree.leaves(outputs)]
    parameters = {name: value for name, value in options.items() if name in kernel.arg_names}
    output_names = [name for name in kernel.arg_names if name not in inputs | parameters]
    with _lock, np.errstate(all="ignore"):
        _make_interpreted(kernel.fn)[grid](**inputs, **dict(zip(output_names, results, strict=True)), **parameters)
    return jax.tree.unflatten(jax.tree.structure(outputs), [x.numpy() for x in results])


@contextlib.contextmanager
def interpret_triton(*, capability=devices.HOPPER, validate=False, corrupt=None):
    """Every operation selects its Triton kernel, in float32 too. Yields the launches, as (kernel name, input shapes).

    `corrupt(kernel_name, outputs)` replaces each launch's outputs.
    """
    import triton

    launches = []

    def call_triton(name, capability, inputs, outputs, grid, options):
        kernel = pkgutil.resolve_name(name)
        launches.append((kernel.__name__, {name: x.shape for name, x in inputs.items()}))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
        run = functools.partial(_run_on_host, kernel, list(inputs), shapes, grid, options)
        results = jax.pure_callback(run, shapes, *inputs.values())
        return results if corrupt is None else corrupt(kernel.__name__, results)

    def list_triton_alone(*arguments):
        return [each for each in list_candidates(*arguments) if each.name == "Triton"]

    list_candidates = attention._list_candidates
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "__call__", _call_device_function)
        patch.setattr(triton_launch, "call_triton", call_triton)
        patch.setattr(attention, "_list_candidates", list_triton_alone)
        patch.setattr(layer, "why_not_fused", lambda *_: None)
        for module in (triton_launch, attention, grouped_matmul, norm):
            patch.setattr(module, "get_compute_capability", lambda _: capability)
        patch.setattr(dispatch, "is_present", lambda _: validate)
        patch.setattr(disk_cache, "get_cache_directory", lambda: None)
        dispatch.reset_validation()
        _on_mesh.clear_cache()
        yield launches
    _on_mesh.clear_cache()
