"""What more experts cost a token, and what a device holds of them: `python -m benchmarks.experts`.

The model is that of the race `sparse`. Every token uses two experts, however many there are.
"""

import argparse
import statistics
import time
from collections.abc import Callable

from benchmarks.harness import describe_machine, print_table
from benchmarks.jobs import SMALL_SPARSE, Job
from jaxmp.cli.devices import offer_cpu_devices
from jaxmp.cli.startup import set_up_jax

FEW, MANY = 2, 32
LENGTHS = (256, 1024)
ROUNDS = 7
DEVICES = 8


def median_seconds(calls: list[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that a change in the machine's speed reaches them all. The first round compiles."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, own in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in seconds]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    set_up_jax(keep_gpu_compiler=False)
    import jax
    from flax import nnx

    import jaxmp

    offer_cpu_devices(DEVICES)
    config = jaxmp.models.preset("mixtral-8x7b", **SMALL_SPARSE)
    models = [jaxmp.init(config.replace(num_experts=count).build) for count in (FEW, MANY)]

    @jax.jit
    def hidden_states(model: nnx.Module, ids: jax.Array) -> jax.Array:
        """Without the output layer, which would hide the difference."""
        return model(ids).last_hidden_state

    def forward(model: nnx.Module, job: Job) -> Callable[[], object]:
        ids = job.ids
        return lambda: hidden_states(model, ids).block_until_ready()

    rows = []
    for length in LENGTHS:
        job = Job(length=length)
        few, many = median_seconds([forward(model, job) for model in models])
        rows.append([f"{job.batch} x {length:,}", f"{few:.3f} s", f"{many:.3f} s", f"{many / few:.2f}x"])
    print(describe_machine("jax"))
    print_table(["Tokens", f"{FEW} experts", f"{MANY} experts", "Ratio"], rows)

    if jax.device_count() >= DEVICES:
        model = jaxmp.shard(models[-1], jaxmp.make_mesh(expert=DEVICES))
        weights = jax.tree.leaves(nnx.state(model, nnx.PathContains("experts")))
        held = sum(max(shard.data.nbytes for shard in weight.addressable_shards) for weight in weights)
        whole = sum(weight.nbytes for weight in weights)
        print(f"\nAt expert={DEVICES}, a device holds {held / 1e6:.0f} of the experts' {whole / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
