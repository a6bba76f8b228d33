"""What quantising costs SmolLM2 in loss, and saves in bytes, beside bitsandbytes: `python -m benchmarks.quantized`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import describe_machine, print_table
from benchmarks.jobs import SMOL
from jaxmp.cli.startup import set_up_jax

ROWS, LENGTH = 8, 512


def our_loss_and_bytes(ids: np.ndarray, kind: str | None) -> tuple[float, int]:
    import jax
    from flax import nnx

    import jaxmp

    model = jaxmp.load(SMOL, quantize=kind)
    total, weight = jax.jit(jaxmp.lm_loss)(model, {"input_ids": ids, "labels": ids})
    return float(total / weight), sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def bitsandbytes_loss(ids: np.ndarray) -> float:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    model.train()  # or a CPU with bfloat16 instructions would compute in that. The model has no dropout.
    with torch.no_grad():
        return float(np.mean([model(row, labels=row).loss.item() for row in torch.tensor(ids)[:, None]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    path = parser.parse_args().text
    set_up_jax(keep_gpu_compiler=False)
    import jaxmp

    text = path.read_text(encoding="utf-8") if path else "\n".join(topics.values())
    tokens = jaxmp.load_tokenizer(SMOL).encode(text)
    starts = np.linspace(0, len(tokens) - LENGTH, ROWS).astype(int)
    ids = np.array([tokens[start : start + LENGTH] for start in starts])

    found = {kind or "float32": our_loss_and_bytes(ids, kind) for kind in (None, "int8", "nf4")}
    plain_loss, plain_bytes = found["float32"]
    rows = [
        [name, f"{loss:.4f}", f"{loss - plain_loss:+.4f}", f"{size / 1e6:.0f} MB, {size / plain_bytes:.0%}"]
        for name, (loss, size) in found.items()
    ]
    theirs = bitsandbytes_loss(ids)
    rows.append(["bitsandbytes' NF4", f"{theirs:.4f}", f"{theirs - plain_loss:+.4f}", ""])
    print(describe_machine("jax", "bitsandbytes"))
    print_table(["Weights", "Loss", "Rise", "Bytes"], rows)


if __name__ == "__main__":
    main()
