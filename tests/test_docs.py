"""The manual's examples run, each page's in order."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

from jaxmp.cli.convert import main as convert_command
from jaxmp.cli.main import main
from tests.helpers import arrays, checkpoint, mesh
from tests.marks import slow

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for name, path in PAGES.items()}
QUICK = ("README.md", "experts.md", "meshes.md")


@pytest.mark.parametrize("page", [name if name in QUICK else slow(name) for name in EXAMPLES if EXAMPLES[name]])
def test_examples(page, tmp_path, monkeypatch, capsys):
    mesh("1x8")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(block.replace("HuggingFaceTB/SmolLM2-135M", str(checkpoint("llama2-meta-mp2"))), names)
    # A bad id or a wrong mask raises nothing inside jit. It shows as NaN, in what is printed or in trained weights.
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out)
    for name, value in names.items():
        if isinstance(value, nnx.Module):
            assert all(np.isfinite(weight).all() for weight in arrays(value).values()), name


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_take_the_flags_and_values_shown(page):
    text = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page].read_text(), re.DOTALL)).replace("\\\n", " ")
    for line in re.findall(r"^(?:srun )?((?:jaxmp|convert_torch_ckpt) .*)", text, re.MULTILINE):
        program, *words = shlex.split(line, comments=True)
        command = main.commands[words.pop(0)] if program == "jaxmp" else convert_command
        if "..." not in words and not any(word.endswith(".toml") for word in words):
            assert command.make_context(program, words).params, line


def test_links():
    for path in PAGES.values():
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / link if link else path
            assert target.exists(), (path, link)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert anchor in {"", *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)}, (
                path,
                anchor,
            )
