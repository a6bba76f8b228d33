"""First-use validation, with faults planted in the Triton kernels. `test_cudnn_fallback.py` plants them in cuDNN."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmp import JaxmpWarning
from jaxmp.kernels import disk_cache, dispatch, triton_launch
from jaxmp.kernels.grouped_matmul.api import grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups
from jaxmp.sharding.placement import Placement
from tests.attention_cases import assert_matches_the_oracle
from tests.helpers import assert_close, mesh
from tests.kernels.interpreter import interpret_triton, pytestmark  # noqa: F401

X, WEIGHT = np.random.default_rng(0).standard_normal((2, 2, 8, 8), np.float32)


def run_grouped_matmul():
    """Asserts that the result is right. Returns whether a kernel computed it, and the warnings."""
    groups = Groups(np.array([8, 8]), 64.0, Placement(mesh("1x1")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = jax.jit(lambda x: grouped_matmul(x, WEIGHT, groups)).trace(X.reshape(16, 8))
    assert_close(traced.lower().compile()(X.reshape(16, 8)), (X @ WEIGHT.mT).reshape(16, 8), 1e-5)
    return "callback" in str(traced.jaxpr), [str(each.message) for each in caught if each.category is JaxmpWarning]


def corrupt_weight_gradient(kernel, output):
    return output * 1.1 if kernel == "weight_gradient_kernel" else output


def leave_rows_without_an_expert_unwritten(kernel, output):
    return output.at[-1].set(jnp.nan)


def reject_the_real_shape(kernel, output):
    if len(output) == 16:
        raise RuntimeError("out of resource: shared memory")
    return output


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (corrupt_weight_gradient, dispatch.MISMATCH),
        (leave_rows_without_an_expert_unwritten, dispatch.MISMATCH),
        (reject_the_real_shape, "out of resource"),
    ],
)
def test_a_faulty_kernel_falls_back_with_one_warning(fault, cause):
    with interpret_triton(validate=True, corrupt=fault):
        is_used, messages = run_grouped_matmul()
        assert run_grouped_matmul() == (False, [])
    assert not is_used and len(messages) == 1
    assert "falls back to the reference" in messages[0] and cause in messages[0]


def test_without_triton_the_warning_names_the_extra(monkeypatch):
    with interpret_triton():
        monkeypatch.setattr(triton_launch, "get_triton_versions", tuple)
        is_used, (message,) = run_grouped_matmul()
    assert not is_used and '"cuda12"' in message


@pytest.mark.slow
def test_an_attention_kernel_with_a_wrong_gradient_falls_back():
    def corrupt(kernel, outputs):
        return outputs[::-1] if kernel == "key_gradient_kernel" else outputs

    with interpret_triton(validate=True, corrupt=corrupt), pytest.warns(JaxmpWarning, match="Triton disagrees"):
        assert_matches_the_oracle("1x1", 64, "causal", dropout=0.2)


def test_a_pass_is_recorded_for_later_processes_and_a_failure_is_not(tmp_path):
    def count_launches(corrupt=None):
        with interpret_triton(validate=True, corrupt=corrupt) as launches, pytest.MonkeyPatch.context() as patch:
            patch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path)
            is_used, _ = run_grouped_matmul()
        return is_used, len(launches)

    assert not count_launches(corrupt_weight_gradient)[0]
    is_used, with_validation = count_launches()
    assert is_used and with_validation > 1
    assert count_launches() == (True, 1)
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert count_launches()[1] >= with_validation
