"""Small models and batches for the tests of the `stage` and `context` axes, with their one-device curves."""

import functools

import jax
import numpy as np
import optax

import jaxmp
from jaxmp.models import GLM4MoEConfig, GLMConfig, LlamaConfig, T5Config
from tests.helpers import random_ids, tiny

SIZES = {"vocab_size": 61, "hidden_size": 32, "num_layers": 7, "num_heads": 4}
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
DECODER = SIZES | DROPOUT | {"num_kv_heads": 2, "mlp_size": 20, "init_std": 0.2}
EXPERTS = {"num_experts": 4, "experts_per_token": 2, "expert_size": 12, "num_dense_layers": 1, "balance_loss": 0.1}
CONFIGS = {
    "llama": LlamaConfig(**DECODER),
    "glm": GLMConfig(**SIZES, **DROPOUT, max_positions=65),
    "t5": T5Config(**SIZES | {"num_layers": 3}, mlp_size=20, head_dim=8, dropout=0.1),
    "sparse": GLM4MoEConfig(**DECODER, **EXPERTS, head_dim=8),
}
LLAMA = CONFIGS["llama"]
STEPS = 6

IDS = random_ids((8, 13), 61)
MASK = np.arange(13) < np.array([13, 3, 7, 9, 2, 12, 5, 4])[:, None]
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}
BATCHES = {
    "llama": BATCH,
    "glm": BATCH | {"prefix_length": np.array([3, 1, 2, 5, 1, 6, 2, 2])},
    "t5": BATCH | {"labels": BATCH["labels"][:, :6]},
    "sparse": BATCH,
}


def on(sizes, config=LLAMA, **options):
    return tiny(config, sizes, **options)


def adam(model, **options):
    return jaxmp.train_step(model, optax.adam(3e-3), **options)


def curve(step, batch=BATCH, steps=STEPS):
    """[steps, 2]: the loss and the gradient's norm."""
    rows = jax.device_get([step(batch) for _ in range(steps)])
    return np.array([[row["loss"], row["grad_norm"]] for row in rows])


@functools.cache
def one_device(family="llama"):
    return curve(adam(tiny(CONFIGS[family])), BATCHES[family])


def held(tree):
    """The bytes on the fullest device."""
    return sum(max(shard.data.nbytes for shard in x.addressable_shards) for x in jax.tree.leaves(tree))
