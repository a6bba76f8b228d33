"""The example loops learn, with small models."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxmp
from tests.helpers import TEXTS, arrays, assert_same_bits, checkpoint, compilations, load_case

EXAMPLES = Path(__file__).parent.parent / "examples"
CASE = "llama2-meta-mp2"


@pytest.mark.parametrize("name", ["grpo", "distill"])
def test_they_import_only_the_public_package(name):
    assert re.findall(r"^(?:from|import) jaxmp.*", (EXAMPLES / f"{name}.py").read_text(), re.MULTILINE) == [
        "import jaxmp"
    ]


@pytest.mark.slow
def test_grpo_raises_the_reward_and_compiles_only_in_its_first_step():
    steps = runpy.run_path(str(EXAMPLES / "grpo.py"))["train"](load_case(CASE, "2x1"), 30, learning_rate=1e-2)
    first = next(steps)
    with compilations() as compiled:
        rewards, kls = np.transpose([first, *steps])
    assert not compiled
    assert rewards[-5:].mean() > rewards[:5].mean() + 0.1
    assert kls[0] < 1e-6 < kls[-1]


@pytest.mark.slow
def test_distillation_brings_the_student_to_the_teacher_and_leaves_the_teacher(tmp_path):
    (corpus := tmp_path / "text.txt").write_text(" ".join(TEXTS * 12))
    example = runpy.run_path(str(EXAMPLES / "distill.py"))
    teacher = load_case(CASE, "1x3")
    student = jaxmp.init(teacher.config.replace(num_layers=1).build, mesh=jaxmp.nn.mesh_of(teacher))
    rows = list(example["train"](student, teacher, corpus, 25, seq_length=16, learning_rate=1e-2))
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"] and rows[-1]["agreement"] > rows[0]["agreement"]
    assert_same_bits(arrays(teacher), arrays(jaxmp.load(checkpoint(CASE))))
