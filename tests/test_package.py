"""Rules about the package as a whole."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmp
from tests.helpers import checkpoint

ROOT = Path(__file__).parent.parent
HOME = Path(jaxmp.__file__).parent
SOURCES = [
    Path(folder, name) for folder, _, names in os.walk(HOME, followlinks=True) for name in names if name.endswith(".py")
]
# Each may import only those before it.
ORDER = [
    "types",
    "errors",
    "options",
    "paths",
    "launchers",
    "endings",
    "imports",
    "internals",
    "stores",
    "dtypes",
    "tensor",
    "quantization",
    "gpus",
    "sharding",
    "kernels",
    "nn",
    "data",
    "checkpoint",
    "training",
    "decoding",
    "analysis",
    "models",
    "converters",
    "api",
    "planning",
    "selftest",
    "tasks",
    "harness",
    "cli",
]


def python(code, *arguments):
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def module_of(path):
    return path.relative_to(HOME).with_suffix("").parts


def imports_of(path):
    """What the file imports from jaxmp, by its full names."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            names += [each.name for each in node.names]
    return [name for name in names if name.startswith("jaxmp.")]


def test_importing_changes_nothing():
    code = """
import logging, os, sys
def state():
    return dict(os.environ), list(logging.root.handlers), logging.root.level
before = state()
import jaxmp, jaxmp.cli.main, jaxmp.cli.convert
assert state() == before and "jax" not in sys.modules
import jax
before, options = state(), dict(jax.config.values)
for name in jaxmp.__all__:
    getattr(jaxmp, name)
assert state() == before and all(jax.config.values[name] == value for name, value in options.items())
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
print(len(jax.devices("cpu")))
"""
    assert python(code) == "3"


@pytest.mark.slow
def test_training_and_saving_leave_the_root_logger_to_the_user_and_import_no_pytorch(tmp_path):
    code = """
import logging, sys, jaxmp
model, ids = jaxmp.load(sys.argv[1]), [[5, 6, 7]] * 2
jaxmp.Trainer(model, {"input_ids": ids, "labels": ids}, out=sys.argv[2], batch_size=2, progress=False).fit()
print(logging.root.handlers, "torch" in sys.modules)
"""
    assert python(code, checkpoint("llama3-meta-mp2"), tmp_path) == "[] False"


def test_help_needs_none_of_the_slow_imports():
    code = """
import sys
from jaxmp.cli import convert, main
for command in (convert.main, main.main, *main.main.commands.values()):
    command(["--help"], standalone_mode=False)
print(sorted({"jax", "numpy", "flax"} & set(sys.modules)))
"""
    assert python(code).endswith("[]")


def test_pytorch_is_never_imported(tmp_path):
    code = """
import sys
from jaxmp.cli.convert import main
main([sys.argv[1], sys.argv[2] + "/a"], standalone_mode=False)
main([sys.argv[2] + "/a", sys.argv[2] + "/b", "--to", "meta"], standalone_mode=False)
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""
    assert python(code, checkpoint("llama3-meta-mp2"), tmp_path).endswith("[]")


@pytest.mark.slow
def test_what_make_gpu_runs_needs_no_package_that_a_bare_gpu_image_lacks():
    code = """
import os, sys
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
sys.modules.update(dict.fromkeys(["grain", "nltk", "rouge_score", "tensorboardX", "tomli_w"]))  # importing one fails

import builtins
from jax._src import xla_bridge
from benchmarks.contestants import ours
from benchmarks.gpu import STEP_BENCHMARKS, shrink_job
from jaxmp.cli.main import main

has_backend = []  # at each pause. A worker that waits for its wave must not hold GPU memory.
builtins.input = lambda: has_backend.append(xla_bridge.backends_are_initialized())
assert min(ours.train_preset(shrink_job(STEP_BENCHMARKS["1b"].job), "1000")["losses"]) > 0
assert has_backend == [False, True]
import tests.test_gpu
main(["selftest", "--only", "resume"])
"""
    assert "PASSED" in python(code)


def test_imports_run_one_way():
    for path in SOURCES:
        own = module_of(path)[0]
        used = {name.split(".")[1] for name in imports_of(path)} - {"__version__"}
        assert own in ("__init__", "__main__") or used <= set(ORDER[: ORDER.index(own) + 1]), path


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    modules = {".".join(("jaxmp", *module_of(path))).removesuffix(".__init__"): path for path in SOURCES}
    del modules["jaxmp"]  # it names everything, lazily

    def defining_module(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {name: set(map(defining_module, imports_of(path))) for name, path in modules.items()}
    assert "jaxmp.nn.linear" in graph["jaxmp.nn.mlp"]
    assert set().union(*graph.values()) <= {"jaxmp", *modules}  # so a wheel lacks none
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


def test_the_public_names_and_the_types_are_installed():
    assert set(jaxmp.__all__) <= set(dir(jaxmp)) and (HOME / "py.typed").exists()
