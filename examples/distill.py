"""Distillation (Hinton et al., 2015): `python examples/distill.py corpus.txt`.

A small new model learns to give the distributions of a frozen teacher.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import optax

import jaxmp

TEMPERATURE = 2.0


def distillation_loss(student, batch, teacher):
    """The KL divergence from the teacher at each token. The logits stay sharded over the vocabulary."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    ours = jax.nn.log_softmax(student(**inputs).logits.astype(jnp.float32) / TEMPERATURE)
    theirs = jax.nn.log_softmax(teacher(**inputs).logits.astype(jnp.float32) / TEMPERATURE)
    is_real = batch["labels"] >= 0
    kl = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
    agrees = ours.argmax(-1) == theirs.argmax(-1)
    count = is_real.sum()
    return TEMPERATURE**2 * (kl * is_real).sum(), count, {"agreement": ((agrees & is_real).sum(), count)}


def train(student, teacher, corpus, steps, seq_length=128, learning_rate=1e-3):
    """Yields each step's metrics."""
    step = jaxmp.train_step(student, optax.adamw(learning_rate), distillation_loss, frozen={"teacher": teacher})
    task = jaxmp.tasks.LM(seq_length=seq_length)
    epochs = (task.batches(teacher, corpus, batch_size=8, seed=epoch) for epoch in itertools.count())
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        yield step(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", default="student")
    options = parser.parse_args()
    mesh = jaxmp.make_mesh(data=jax.device_count())
    teacher = jaxmp.load(options.teacher, mesh=mesh)
    student = jaxmp.init(teacher.config.replace(num_layers=2).build, mesh=mesh)
    student.tokenizer = teacher.tokenizer
    for number, metrics in enumerate(train(student, teacher, options.corpus, options.steps), 1):
        print(f"step {number}: loss {metrics['loss']:.3f}, agreement {metrics['agreement']:.1%}", flush=True)
    jaxmp.save(student, options.out)


if __name__ == "__main__":
    main()
