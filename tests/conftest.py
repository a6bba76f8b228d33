"""The tests run on 8 CPU devices. With JAX_PLATFORMS=cuda they use the GPUs, and skip meshes that do not fit."""

import gc
import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("PJRT_NPROC", "32")  # enough threads for every device's side of a collective
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # the commands would fill the user's
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # a source line for each operation slows lowering
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy's and PyTorch's idle threads spin, on the other worker's core
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # only the GPU compiler is installed
    # Tiny models spend their time compiling. `XLA_FLAGS= make test` runs with XLA's defaults instead.
    _flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    os.environ.setdefault("XLA_FLAGS", " ".join(_flags))
else:
    # Timing each product's candidate kernels would be most of a tiny model's compilation.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import pytest

pytest.register_assert_rewrite("tests.helpers")

MAPPINGS_TO_KEEP = 20_000  # Linux allows 65,530

gc.set_threshold(50_000, 20, 20)  # tracing makes many short-lived objects, and a full collection walks all of JAX


def pytest_configure():
    """Test modules, workers and later runs share their compilations. Subprocesses keep the cache off."""
    import jax

    folder = os.environ.get("JAXMP_TEST_CACHE") or Path(__file__).parents[1] / ".jax_cache"
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    gc.freeze()  # the imports live to the end, so later collections need not walk them


@pytest.fixture(autouse=True, scope="session")
def _quick_gpu_compiler(tmp_path_factory):
    from jaxmp.analysis.target import Target
    from tests.gpu_compiler import quick_options

    usual, quick = Target.compiler_options.fget, quick_options(tmp_path_factory.mktemp("cuda"))

    def options(target):
        return usual(target) | (quick if target.compiler == "gpu" else {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "compiler_options", property(options))
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many.

    Until they are many, later modules reuse the small programs and the traces of JAX's own functions.
    """
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") < MAPPINGS_TO_KEEP:
        return
    import jax

    jax.clear_caches()
    gc.collect()
