"""One test for each private or unstable API, so that an upgrade that moves one fails here, by name."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxmp import internals
from jaxmp.checkpoint.shares import Piece, Share
from jaxmp.checkpoint.writer import write_store
from tests import cudnn
from tests.helpers import assert_close, assert_same_bits
from tests.processes import PATIENCE, free_address


def test_the_compilation_cache_is_bypassed_only_inside_the_context():
    events = []

    def note_event(event, **_):
        events.append(event)

    def uses_cache():
        events.clear()
        jax.jit(lambda x: x + 1).lower(np.float32(0)).compile()
        return "/jax/compilation_cache/compile_requests_use_cache" in events

    jax.monitoring.register_event_listener(note_event)
    try:
        assert uses_cache()
        with internals.bypass_compilation_cache():
            assert not uses_cache()
        assert uses_cache()
    finally:
        jax.monitoring.unregister_event_listener(note_event)


def test_the_trace_is_another_inside_a_transformation():
    outside = internals.current_trace()
    seen = []

    def note(x):
        seen.extend([internals.current_trace(), internals.current_trace()])
        return x

    jax.make_jaxpr(note)(1.0)
    assert seen[0] == seen[1] != outside
    assert internals.current_trace() == outside


def test_matrix_products_are_found_in_scans_and_scopes():
    def program(x, weights, last):
        x, _ = jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)
        with jax.named_scope("readout"):
            return x @ last

    jaxpr = jax.make_jaxpr(program)(np.ones((2, 3)), np.ones((5, 3, 3)), np.ones((3, 7))).jaxpr
    scanned, last = internals.matrix_products(jaxpr)
    assert (scanned.flops, last.flops) == (5 * 2 * 2 * 3 * 3, 2 * 2 * 3 * 7)
    assert "readout" in last.scopes and "readout" not in scanned.scopes


def test_captured_arrays_are_found_at_any_depth():
    outer, inner = jnp.ones((3, 5)), jnp.ones((5, 7))

    def program(x):
        return jax.jit(lambda y: y @ inner)(x @ outer)

    traced = jax.jit(program).trace(np.ones((2, 3)))
    assert {np.shape(value) for value in internals.constants_of(traced)} == {(3, 5), (5, 7)}


def packed_attention(queries, keys, values, is_causal=True):
    """Two documents, of 3 and 5 tokens."""
    documents = {"offsets": jnp.array([[0, 3, -1]]), "lengths": jnp.array([[3, 5]])}
    return internals.cudnn_packed_attention(queries, keys, values, scale=0.5, is_causal=is_causal, **documents)


@pytest.mark.parametrize("is_causal", [True, False])
def test_cudnn_takes_the_offsets_of_documents(is_causal):
    inputs = np.random.default_rng(0).normal(size=(3, 1, 8, 2, 8)).astype(np.float32)
    documents = np.array([0] * 3 + [1] * 5)
    same_document = (documents[:, None] == documents)[None, None]
    expected = jax.nn.dot_product_attention(*inputs, mask=same_document, scale=0.5, is_causal=is_causal)
    with cudnn.imitated(hopper=True):
        assert_close(jax.jit(packed_attention, static_argnums=3)(*inputs, is_causal), expected, 1e-5)


def test_a_remat_policy_recognises_cudnns_forward_pass():
    answers = {}

    def policy(primitive, *inputs, **params):
        answers[primitive.name] = internals.is_cudnn_attention(primitive, *inputs, **params)
        return False

    def loss(x):
        return jnp.sin(packed_attention(x, x, x)).sum()

    with cudnn.imitated(hopper=True):
        jax.make_jaxpr(jax.grad(jax.checkpoint(loss, policy=policy)))(np.ones((1, 8, 2, 8), np.float32))
    assert sum(answers.values()) == 1 and answers["sin"] is False


def test_the_coordinator_has_a_store_and_barriers():
    with pytest.raises(RuntimeError, match="has not been initialised"):
        internals.coordinator()
    code = """
import sys, jax
from jaxmp.internals import coordinator
address = sys.argv[1]
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
client = coordinator()
client.key_value_set("old/a", "1")
client.key_value_set("new/b", "2")
for _ in range(2):  # a barrier's name is used again
    client.wait_at_barrier("barrier", 60_000, [0])
client.key_value_delete("old")
print(client.key_value_dir_get("old"), client.key_value_dir_get("new"))
"""
    command = [sys.executable, "-c", code, free_address()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.strip() == "[] [('new/b', '2')]", result.stderr


def test_gpus_that_are_not_there_can_be_compiled_for():
    from jaxmp.analysis.target import has_gpu_compiler, read_target

    if not has_gpu_compiler():
        pytest.skip('needs the extra "plan"')
    devices = read_target("16xH100", "gpu").devices()  # which describes them to `compile_only_gpus`
    assert len(devices) == 16
    assert {device.process_index for device in devices} == {0, 1}
    assert str(devices[0].compute_capability).startswith("9.0")


def test_a_new_cpu_client_has_any_number_of_devices():
    devices = internals.new_cpu_devices(3)
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P("data"))
    compiled = jax.jit(jnp.sum).lower(jax.ShapeDtypeStruct((6,), np.float32, sharding=sharding)).compile()
    assert len(devices) == 3 and "all-reduce" in compiled.as_text()


def test_stock_orbax_reads_the_stores_of_two_processes_as_one_checkpoint(tmp_path):
    arrays = {"params.layer.weight": np.arange(4096, dtype=np.float32).reshape(4, -1), "count": np.arange(4)}

    def half(array, number):
        index = (slice(2 * number, 2 * number + 2),)
        return Share(array.shape, array.dtype, array[index].shape, [Piece(index, array[index].copy)])

    stores = [tmp_path / "first", tmp_path / "second"]
    for number, store in enumerate(stores):
        write_store(store, {path: half(array, number) for path, array in arrays.items()})
    internals.make_orbax_checkpoint(tmp_path / "out", stores, arrays)
    for checkpointer in (ocp.PyTreeCheckpointer(), ocp.StandardCheckpointer()):
        tree = checkpointer.restore(tmp_path / "out")
        assert_same_bits({"params.layer.weight": tree["params"]["layer"]["weight"], "count": tree["count"]}, arrays)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
