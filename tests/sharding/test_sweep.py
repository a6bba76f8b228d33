"""On awkward meshes and sizes, a step compiles without an abort or a rematerialization, and matches one device.

`JAXMP_SWEEP_SEEDS=100:150 pytest tests/sharding/test_sweep.py -k seed` runs seeds 100 to 149 in place of the defaults.
"""

import os

import pytest

from tests.sharding.sweep import Case, CaseRunner, draw_case

pytestmark = pytest.mark.slow

DEFAULT_SEEDS = (2, 9, 11)  # GLM on three axes, a sparse model on five, and T5 on two
SIZES = {"vocab_size": 50, "num_layers": 3}
REGRESSIONS = {
    "stage and model pad one dimension": Case(
        {"stage": 2, "model": 3},
        "llama",
        SIZES | {"hidden_size": 32, "num_heads": 4, "num_kv_heads": 2, "mlp_size": 64},
    ),
    "context and model split the sequence unevenly": Case(
        {"stage": 2, "data": 2, "expert": 2, "context": 2, "model": 3},
        "llama",
        SIZES | {"hidden_size": 24, "num_heads": 5, "head_dim": 4, "mlp_size": 20, "dropout": 0.1},
        batch_size=6,
        seq_length=10,
        sequence_parallel=True,
    ),
    "the pipeline pads the batch": Case(
        {"stage": 3, "data": 2, "expert": 2, "model": 3},
        "glm",
        SIZES | {"hidden_size": 60, "num_heads": 12, "max_positions": 17},
        batch_size=6,
        seq_length=10,
        fsdp=True,
    ),
}


def get_seeds():
    seed_range = os.environ.get("JAXMP_SWEEP_SEEDS")
    if not seed_range:
        return DEFAULT_SEEDS
    start, stop = seed_range.split(":")
    return range(int(start), int(stop))


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = CaseRunner(tmp_path_factory.mktemp("sweep") / "stderr.log")
    yield runner
    runner.stop_process()


def assert_no_faults(runner, case):
    faults = runner.find_faults(case)
    if faults:
        pytest.fail("\n".join([repr(case), *faults]), pytrace=False)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_case_matches_one_device(name, runner):
    assert_no_faults(runner, REGRESSIONS[name])


@pytest.mark.parametrize("seed", get_seeds())
def test_seeded_case_matches_one_device(seed, runner):
    assert_no_faults(runner, draw_case(seed))
