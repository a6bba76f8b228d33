"""GRPO (Shao et al., 2024) with LoRA: `python examples/grpo.py`.

The model learns to answer with numbers. Put your own task in `PROMPTS` and `reward`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmp

PROMPTS = ["My favourite thing is", "The answer is", "Yesterday I counted", "She opened the box and saw"]
KL_WEIGHT = 0.01


def reward(text: str) -> float:
    """The share of the characters that are digits."""
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def grpo_loss(model, batch):
    """Each batch of samples is used for one step, so the ratio to the sampling policy is 1 and needs no clipping."""
    tokens = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    log_probs = jaxmp.token_log_probs(model, tokens)
    log_ratios = jaxmp.token_log_probs(jaxmp.without_adapters(model), tokens) - log_probs
    kl = jnp.expm1(log_ratios) - log_ratios  # 0 where there is no label
    count = (batch["labels"] >= 0).sum()
    losses = KL_WEIGHT * kl - batch["advantages"][:, None] * log_probs
    return losses.sum(), count, {"kl": (kl.sum(), count)}


def sample(model, prompts, is_real, group, new_tokens, seed):
    """A batch with `group` answers to each prompt, and their rewards. Its shapes never change."""
    out = jaxmp.generate(
        model,
        prompts,
        attention_mask=is_real,
        do_sample=True,
        top_k=0,
        num_return_sequences=group,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        seed=seed,
    )
    rewards = np.array([reward(model.tokenizer.decode(row)) for row in out.ids]).reshape(-1, group)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    prompts = prompts.repeat(group, 0)
    batch = {
        "input_ids": np.hstack([prompts, out.ids]),
        "attention_mask": np.hstack([is_real.repeat(group, 0), np.ones_like(out.ids, bool)]),
        "labels": np.hstack([np.full_like(prompts, -100), out.ids]),
        "advantages": advantages.ravel().astype(np.float32),
    }
    return batch, rewards


def train(model, steps, group=8, new_tokens=12, learning_rate=1e-3):
    """Yields each step's mean reward, and its KL divergence from the base model."""
    rows = [model.tokenizer.encode(prompt) for prompt in PROMPTS]
    width = max(map(len, rows))
    prompts = np.array([[0] * (width - len(row)) + row for row in rows])
    is_real = np.arange(width) >= np.array([[width - len(row)] for row in rows])

    jaxmp.add_lora(model, 8, targets="all")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    step = jaxmp.train_step(model, optimizer, grpo_loss)
    for number in range(steps):
        # The step updates the model in place, so this samples from the present weights.
        batch, rewards = sample(model, prompts, is_real, group, new_tokens, seed=number)
        yield rewards.mean(), float(step(batch)["kl"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    model = jaxmp.load(options.model, mesh=jaxmp.make_mesh(data=jax.device_count()))
    for number, (mean_reward, kl) in enumerate(train(model, options.steps), 1):
        print(f"step {number}: reward {mean_reward:.3f}, KL {kl:.3f}", flush=True)


if __name__ == "__main__":
    main()
