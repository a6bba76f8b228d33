"""The persistent compilation cache is on by default, yields to the user's settings, and has stable keys."""

import os
from types import SimpleNamespace

import jax
import pytest

from jaxmp.sharding import compilation_cache
from jaxmp.sharding.compilation_cache import enable_compilation_cache, get_cache_directory

JAX_DEFAULTS = {
    "jax_compilation_cache_dir": None,
    "jax_enable_compilation_cache": True,
    "jax_compilation_cache_max_size": -1,
    "jax_persistent_cache_min_compile_time_secs": 1.0,
}


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """A replacement for JAX's configuration, with the user's cache directory under `tmp_path`."""
    values = dict(JAX_DEFAULTS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax, "config", SimpleNamespace(values=values, update=values.__setitem__))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return values


@pytest.mark.parametrize(
    ("user_settings", "home", "is_distributed", "expected"),
    [
        ({"jax_compilation_cache_dir": "mine"}, ".", False, "mine"),
        ({"jax_compilation_cache_dir": "gs://bucket/cache"}, ".", False, None),
        ({"jax_enable_compilation_cache": False}, ".", False, None),
        ({}, "a-file", False, None),
        ({}, ".", True, None),
    ],
    ids=["the user's own", "object store", "disabled", "not writable", "several hosts"],
)
def test_the_default_cache_stays_off(user_settings, home, is_distributed, expected, settings, tmp_path, monkeypatch):
    (tmp_path / "a-file").touch()
    settings.update(user_settings)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    enable_compilation_cache()
    assert settings == JAX_DEFAULTS | user_settings and os.listdir(tmp_path) == ["a-file"]
    directory = get_cache_directory()
    assert (directory and str(directory)) == expected


def test_the_default_cache_keeps_the_users_threshold(settings, tmp_path):
    settings["jax_persistent_cache_min_compile_time_secs"] = 5
    enable_compilation_cache()
    assert get_cache_directory() == tmp_path / "jaxmp" / "compiled"
    assert settings["jax_persistent_cache_min_compile_time_secs"] == 5
    assert settings["jax_compilation_cache_max_size"] > 0


def test_only_the_least_recently_used_programs_are_evicted(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MAX_ENTRIES", 1)
    directory = tmp_path / "jaxmp" / "compiled"
    directory.mkdir(parents=True)
    for name in ("old-cache", "old-atime", "new-cache", "new-atime", "other.json"):
        (directory / name).touch()
    os.utime(directory / "old-atime", (0, 0))
    enable_compilation_cache()
    assert sorted(os.listdir(directory)) == ["new-atime", "new-cache", "other.json"]
