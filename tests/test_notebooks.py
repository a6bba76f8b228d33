"""The example notebooks run in a real kernel, with small models, and again with another mesh in the same kernel."""

import copy
import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.helpers import checkpoint

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = 'jaxmp.models.preset("glm-10b-chinese", num_layers=2, hidden_size=64, num_heads=8, vocab_size=256)'
SMALL_CHAT = str(checkpoint("llama3-meta-mp2"))
# What is replaced in the first pass, what in the second, the cells that run again, and words to be shown.
CASES = {
    "fine-tune": (
        {"HuggingFaceTB/SmolLM2-135M": str(checkpoint("llama2-meta-mp2"))},
        {"device_count(), 4": "device_count(), 2", "STEPS = 8": "STEPS = 9"},
        slice(None, -1),
        ["Resuming run from step 8", "tokens/s", "CPU 3", "exported", "<pre"],
    ),
    "chat": (
        {"HuggingFaceTB/SmolLM2-135M-Instruct": SMALL_CHAT, "jax.device_count()": "1", "STEPS = 20": "STEPS = 5"},
        {"STEPS = 5": "STEPS = 6"},
        slice(None),
        ["Resuming chat-run from step 5", "Tuned:", "Base:"],
    ),
    "own-loop": (
        {"HuggingFaceTB/SmolLM2-135M-Instruct": SMALL_CHAT, "jax.device_count()": "1", "STEPS = 8": "STEPS = 2"},
        {"STEPS = 2": "STEPS = 3"},
        slice(None),
        ["drift 0.000", "step 3: loss"],
    ),
    "own-model": (
        {},
        {"data=2, model=4": "model=2"},
        slice(3),
        ["OK: on data=2,model=4", "OK: on data=1,model=2", "the output of norm", "<pre"],
    ),
    "plan": (
        {
            '"glm-10b-chinese"': SMALL,
            "640}": '16, "compiler": "cpu"}',
            "4xA30": "1x0.001GB",
            '"8xA100-80GB", **': '"1xA100", **',
        },
        {'"data": 2, "model": 4': '"model": 2'},
        slice(2),
        ["--mesh data=2,model=4", "--mesh data=1,model=2", "What would fit", "<pre"],
    ),
}


def replaced(cells, changes):
    cells = copy.deepcopy(cells)
    for old, new in changes.items():
        assert any(old in cell.source for cell in cells), old
        for cell in cells:
            cell.source = cell.source.replace(old, new)
    return cells


def execute(name, folder):
    first, second, again, _ = CASES[name]
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    install, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert "%pip install" in install.source
    cells = replaced(cells, first)
    notebook.cells = cells + replaced(cells[again], second)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    return [output for cell in notebook.cells for output in cell.outputs]


@pytest.mark.slow
@pytest.mark.parametrize("name", [path.stem for path in sorted(EXAMPLES.glob("*.ipynb"))])
def test_notebook(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    outputs = execute(name, tmp_path)
    shown = "".join(output.get("text", "") + output.get("data", {}).get("text/html", "") for output in outputs)
    assert all(words in shown for words in CASES[name][3]) and "Error" not in shown, shown
