"""Loading and saving overlap their compilations, copies and disk writes, with the same results."""

import os
import threading

import jax
import optax
import pytest

import jaxmp
from jaxmp.checkpoint import signature, weights, writeback
from jaxmp.checkpoint.weights import tensors_of
from tests.helpers import TINY_LLAMA, arrays, assert_same_bits, compilations, tiny


def test_loading_compiles_each_layer_program_once_and_off_the_main_thread(tmp_path, monkeypatch):
    model = tiny(TINY_LLAMA.replace(num_layers=5))
    jaxmp.save(model, tmp_path / "model")
    monkeypatch.setattr(weights, "_MOST_BYTES_AT_ONCE", 0)
    threads = []

    def note_thread(event, _, **details):
        if event.endswith("backend_compile_duration") and details["fun_name"] == "jit(set_layer)":
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(note_thread)
    try:
        loaded = jaxmp.load(tmp_path / "model")
    finally:
        jax.monitoring.unregister_event_duration_listener(note_thread)
    assert threads and threading.main_thread() not in threads
    assert_same_bits(arrays(loaded), arrays(model))


def test_a_signature_takes_one_program_on_an_accelerator(monkeypatch):
    model = tiny(TINY_LLAMA)
    expected = signature.signature_of(tensors_of(model))
    monkeypatch.setattr(signature, "_is_on_one_accelerator", lambda _: True)
    with compilations() as compiled:
        assert signature.compute_model_signature(model) == expected
    assert len(compiled) == 1


def test_a_save_that_does_not_wait_for_its_copies_writes_the_same_weights(tmp_path):
    step = jaxmp.train_step(tiny(TINY_LLAMA, "2x2"), optax.sgd(1))
    step._prepare_save(tmp_path / "model", {}, overwrite=False, adapter_only=False, copy=True, wait=False)()
    assert_same_bits(arrays(jaxmp.load(tmp_path / "model")), arrays(step.model))


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system has no posix_fadvise")
def test_writeback_starts_while_the_directory_is_being_written(tmp_path, monkeypatch):
    advised = threading.Event()
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: advised.set())
    with writeback.start_writeback(tmp_path / "store"):
        (tmp_path / "store").mkdir()
        (tmp_path / "store" / "data").write_bytes(b"values")
        assert advised.wait(300)
