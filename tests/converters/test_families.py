"""A new family is two files, which the guide in docs/own-model.md shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxmp
from jaxmp.converters.layouts import find_shards
from jaxmp.converters.names import DIALECTS
from jaxmp.models import CONFIGS, PRESETS
from tests.helpers import REFERENCE, assert_close, assert_same_bits, random_ids, read_json
from tests.oracles import call, randomised, to_numpy, transformers

GUIDE = Path(__file__).parents[2] / "docs" / "own-model.md"
USE_THE_FAMILY = """
import numpy as np
import jaxmp
from jaxmp.cli.convert import main

assert jaxmp.models.preset("ernie-4.5-0.3b").architecture == "ernie"
jaxmp.save(jaxmp.load("theirs"), "ours")
model, ids = jaxmp.load("ours"), np.load("ids.npy")
np.save("logits.npy", model(ids).logits)
np.save("loss.npy", np.divide(*jaxmp.lm_loss(model, {"input_ids": ids, "labels": ids})))
main(["ours", "exported", "--to", "hf"], standalone_mode=False)
"""


def random_ernie():
    sizes = {"vocab_size": 211, "hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
    return randomised(transformers.Ernie4_5Config(**sizes, num_attention_heads=6, num_key_value_heads=2, head_dim=8))


def weights_of(model):
    return {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.slow
def test_the_guides_two_files_add_ernie(tmp_path):
    """They go into a copy of the package, and nothing else there changes."""
    package = shutil.copytree(Path(jaxmp.__file__).parent, tmp_path / "jaxmp")
    files = dict(re.findall(r"```py\n# (\S+)\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    assert sorted(files) == ["converters/names/ernie.py", "models/ernie.py"]
    for name, code in files.items():
        (package / name).write_text(code)

    theirs, ids = random_ernie(), random_ids((2, 9), 211)
    theirs.save_pretrained(tmp_path / "theirs")
    np.save(tmp_path / "ids.npy", ids)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", USE_THE_FAMILY]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    wanted = call(theirs, input_ids=ids).logits
    assert read_json(tmp_path / "ours" / "jaxmp.json")["architecture"] == "ernie"
    assert_close(np.load(tmp_path / "logits.npy"), wanted)
    assert_close(np.load(tmp_path / "loss.npy"), call(theirs, input_ids=ids, labels=ids).loss)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert type(exported) is type(theirs)
    assert_same_bits(weights_of(exported), weights_of(theirs))
    assert_close(call(exported, input_ids=ids).logits, wanted)


def test_every_family_is_found_with_its_presets_and_a_hub_name_map():
    assert {"bert", "chatglm", "glm", "glm4", "gpt2", "llama", "t5"} <= set(CONFIGS)
    assert {type(config) for config in PRESETS.values()} <= set(CONFIGS.values())
    writers = [(dialect.config_type, dialect.target) for dialect in DIALECTS if dialect.target]
    assert len(set(writers)) == len(writers)
    assert {config_type for config_type, target in writers if target == "hf"} == set(CONFIGS.values())


def test_defining_a_config_elsewhere_registers_nothing():
    class Elsewhere(jaxmp.models.LlamaConfig):
        architecture = "elsewhere"

    assert Elsewhere.architecture not in CONFIGS


@pytest.mark.parametrize("folder", sorted(REFERENCE.glob("*/checkpoint")), ids=lambda folder: folder.parent.name)
def test_one_dialect_matches_so_their_order_means_nothing(folder):
    shards = find_shards(folder, None)
    matching = [dialect.title for dialect in DIALECTS if dialect.layout == shards.layout and dialect.matches(shards)]
    assert len(matching) == 1, matching
