"""Masks and biases for the attention tests, and attention written out in full as their oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.nn.prefix import Prefix
from jaxmp.nn.setup import execution_of
from tests.helpers import TINY_GLM, TINY_LLAMA, TINY_T5, mesh, random_ids

BATCH, SIZE, HEADS, SHARED = 5, 16, 6, 5


def masks(length):
    index, rng = np.arange(length), np.random.default_rng(0)
    # No padding, some on the right, on the left, on both sides, and nothing but padding.
    keys = (index >= np.array([0, 0, 37, 3, length])[:, None]) & (index < length - np.array([0, 29, 0, 9, 0])[:, None])
    holes, prefix = keys & (rng.random(keys.shape) < 0.8), np.array([0, 1, length // 2, length - 3, length])
    segments = np.cumsum(rng.random(keys.shape) < 4 / length, 1)
    return {
        "none": None,
        "causal": nn.Mask(causal=True),
        "prefix": nn.Mask(causal=True, prefix_length=prefix),
        "padding": nn.Mask(keys=holes),
        "causal padding": nn.Mask(causal=True, keys=keys),
        "prefix padding": nn.Mask(causal=True, keys=keys, prefix_length=prefix),
        "documents": nn.Mask(causal=True, segments=segments, keys=holes),
        "dense": nn.Mask(dense=rng.random((BATCH, length, length)) < 0.3),
    }


def make_layer(shape, *, prefix=False, dropout=0.0, head_dim=8, dtype="float32", attention="auto", rules=None):
    """A fresh layer, in training mode. Copying one is much quicker than compiling `init` for each mesh."""
    layer = jaxmp.shard(nnx.clone(_first_layer(prefix, dropout, head_dim, dtype, attention)), mesh(shape), rules=rules)
    layer.train()
    return layer


@functools.cache
def _first_layer(prefix, dropout, head_dim, dtype, attention):
    def build(rngs):
        sizes = {"num_kv_heads": 2, "head_dim": head_dim, "init": nnx.initializers.normal(0.3)}
        layer = nn.Attention(SIZE, HEADS, dropout=dropout, rngs=rngs, **sizes)
        layer.prefix = Prefix(layer, length=SHARED, rngs=rngs) if prefix else None
        return layer

    return jaxmp.init(build, dtype=dtype, attention=attention)


def whole_mask(mask, queries, keys):
    query, key = np.ogrid[:queries, :keys]
    allowed = jnp.ones((1, queries, keys), bool)
    if mask.causal:
        allowed &= (key <= query) | (key < (0 if mask.prefix_length is None else mask.prefix_length[:, None, None]))
    if mask.keys is not None:
        allowed &= mask.keys[:, None]
    if mask.segments is not None:
        allowed &= mask.segments[:, :, None] == mask.segments[:, None]
    return allowed if mask.dense is None else allowed & mask.dense


def written_out(layer, x, *, mask=None, bias=None, memory=None):
    source = x if memory is None else memory
    queries, keys, values = layer.query(x), layer.key(source).swapaxes(1, 2), layer.value(source).swapaxes(1, 2)
    own = keys.shape[2]
    keys, values = (keys, values) if layer.prefix is None else layer.prefix(keys, values)
    keys, values = (jnp.repeat(a, HEADS // a.shape[1], 1) for a in (keys, values))
    before = [(0, 0)] * 3 + [(keys.shape[2] - own, 0)]
    scores = jnp.einsum("bqhd,bhkd->bhqk", queries, keys, precision="highest") * layer.scale
    if isinstance(bias, nn.RelativeBias):
        reach = bias.values.shape[1] // 2
        bias = bias.values[None][..., (np.arange(own) - np.arange(x.shape[1])[:, None]).clip(-reach, reach) + reach]
    if bias is not None:
        scores += jnp.pad(bias, before)
    allowed = jnp.pad(whole_mask(mask or nn.Mask(), x.shape[1], own)[:, None], before, constant_values=True)
    weights = jnp.where(allowed, jax.nn.softmax(jnp.where(allowed, scores, -1e30)), 0)
    if draw := layer.dropout.draw(len(x)):
        weights = draw(weights, np.arange(weights[0].size, dtype=np.uint32).reshape(weights.shape[1:]))
    return layer.output(jnp.einsum("bhqk,bhkd->bqhd", weights, values, precision="highest"))


def result_and_gradients(call, layer, length, mask=None, bias=None, source_length=None):
    """Of the input, the weights and the bias, under a loss that weighs every output differently."""
    rng = np.random.default_rng(1)
    x, weights, memory = (rng.normal(size=(BATCH, n, SIZE)).astype("f") for n in (length, length, source_length or 1))
    shape = {None: (), "relative": (HEADS, 41), "dense": (1, HEADS, length, length)}[bias]
    graphdef, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x, memory, values, rest, mask):
        values = values.astype(execution_of(layer).dtype)
        given = {None: None, "relative": nn.RelativeBias(values), "dense": values}[bias]
        model = nnx.merge(graphdef, params, rest, copy=True)
        y = call(model, x, mask=mask, bias=given, memory=memory if source_length else None).astype(jnp.float32)
        return (y * weights).sum(), y

    whole = jax.NamedSharding(nn.mesh_of(layer), jax.P())
    run = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True), out_shardings=whole)
    return jax.tree.leaves(jax.device_get(run(params, x, memory, rng.normal(size=shape).astype("f"), rest, mask)))


def assert_matches_the_oracle(shape, length, mask="none", *, bias=None, source_length=None, tolerance=1e-5, **options):
    inputs = length, masks(source_length or length)[mask], bias, source_length
    ours = result_and_gradients(nn.Attention.__call__, make_layer(shape, **options), *inputs)
    theirs = result_and_gradients(written_out, make_layer("1x1", **{**options, "dtype": "float32"}), *inputs)
    scale = np.median([np.linalg.norm(x) for x in theirs])  # for the keys' bias, whose true gradient is 0
    for a, b in zip(ours, theirs, strict=True):
        assert np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), scale)


CASES = [
    *({"mask": name} for name in masks(64)),
    {"mask": "causal", "bias": "relative"},
    {"mask": "padding", "bias": "relative", "prefix": True},
    {"mask": "causal padding", "prefix": True},
    {"mask": "causal", "bias": "dense"},
    {"mask": "padding", "source_length": 333},
]


def case_name(case):
    return " ".join(str(value if isinstance(value, str) else key) for key, value in case.items())


def job(name, length):
    """A model that cuDNN can run, with 12 heads of 16 channels and no dropout on their weights; and a batch."""
    llama = TINY_LLAMA.replace(hidden_size=192, init_std=0.05)
    glm = TINY_GLM.replace(hidden_size=192, max_positions=20000, attention_dropout=0.0)
    t5 = TINY_T5.replace(hidden_size=192, head_dim=16, dropout=0.0)
    ids = random_ids((2, length))
    batch = {"input_ids": ids, "labels": ids}
    return {
        "causal": (llama, batch),
        "padding": (llama, {**batch, "attention_mask": (ids > 9).cumprod(1)}),
        "documents": (llama, {**batch, "segment_ids": np.cumsum(ids < 5, 1)}),
        "prefix": (glm, {**batch, "prefix_length": np.array([3, 50])}),
        "t5": (t5, {**batch, "attention_mask": (ids > 9).cumprod(1)}),
    }[name]
