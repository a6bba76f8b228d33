"""A run that compiles in a moment, for the tests of what goes on around the steps."""

import signal

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxmp
from jaxmp import AdamW, nn
from tests.helpers import mesh

X = np.random.default_rng(0).normal(size=(27, 4))
DATA = {"x": X, "y": X[:, ::-1]}


class Small(nnx.Module):
    def __init__(self, rngs):
        self.mlp = nn.MLP(4, 16, dropout=0.2, init=nnx.initializers.normal(0.5), rngs=rngs)


def squared_error(model, batch):
    return jnp.square(model.mlp(batch["x"]) - batch["y"]).sum(), batch["y"].size


def trainer(out, shape="1x1", data=DATA, model=None, **options):
    model = model or jaxmp.init(Small, mesh=mesh(shape))
    defaults = {"steps": 12, "optimizer": AdamW(0.03), "log_interval": 1, "save_interval": 4, "loss_fn": squared_error}
    return jaxmp.Trainer(model, data, out=out, **defaults | options)


def losses(rows):
    return [row["loss"] for row in rows]


def interrupted_at(trainer, count, number):
    take = trainer.step._take

    def take_and_signal(*arguments):
        metrics = take(*arguments)
        if trainer.step.count == count:
            signal.raise_signal(number)
        return metrics

    trainer.step._take = take_and_signal
    return trainer
