"""What each process of test_hosts.py runs: the Python interface, on two devices each."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
from flax import nnx

import jaxmp
from jaxmp.tensor import Tensor
from jaxmp.training import trackers


class Counted:
    """Examples that note which of them are read."""

    def __init__(self, count):
        self.ids, self.read = np.random.default_rng(0).integers(3, 200, (count, 8)), []

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        self.read.append(index)
        return {"input_ids": self.ids[index], "labels": self.ids[index]}


def with_metric(model, batch):
    return *jaxmp.lm_loss(model, batch), {"mean_id": (batch["input_ids"].sum(), batch["input_ids"].size)}


def with_reference(model, batch, ref):
    total, count = jaxmp.lm_loss(model, batch)
    return total, count, {"gain": (-total - jaxmp.token_log_probs(ref, batch).sum(), count)}


def work(source, folder, mesh, other_mesh):
    sizes, blocks = [], Tensor.blocks

    def counting(tensor, indices):
        def read(index):
            sizes.append((block := tensor.read_block(index)).size)
            return block

        return blocks(Tensor(tensor.shape, tensor.dtype, None, None, read), indices)

    Tensor.blocks = counting
    model = jaxmp.load(source, mesh=mesh, fsdp=True)
    Tensor.blocks = blocks
    data, tracked = Counted(12), []
    client = SimpleNamespace(log=lambda step, values: tracked.append(step), finish=lambda failed: None)
    trackers._CLIENTS["json"] = lambda run: client  # under the name of a package that is installed
    trainer = jaxmp.Trainer(
        jaxmp.add_lora(model, 2, dropout=0.1),
        data,
        steps=4,
        log_interval=3,
        loss_fn=with_metric,
        callbacks=[lambda row: jax.process_index() == jax.process_count() - 1],  # one process stops them all
        report_to="json",
        batch_size=4,
        eval_data=Counted(7),
        eval_interval=3,
        optimizer=jaxmp.AdamW(0.01),
    )
    result = trainer.fit()
    del trackers._CLIENTS["json"]
    frozen = {"ref": nnx.clone(jaxmp.merge_lora(model))}
    step = jaxmp.train_step(jaxmp.shard(model, other_mesh), optax.adam(1e-3), with_reference, frozen=frozen)
    metrics = [step({"input_ids": data.ids[:2], "labels": data.ids[:2]}) for _ in range(2)][-1]
    jaxmp.save(model, folder / "saved")
    try:
        jaxmp.save(model, folder / "saved")
    except OSError as error:
        refusal = str(error)
    return {
        "weights_read": sum(sizes),
        "examples_read": data.read,
        "losses": [result["loss"], result["eval_loss"], float(metrics["loss"]), float(metrics["gain"])],
        "mean_id": [result["mean_id"], result["eval_mean_id"]],
        "tracked": tracked,
        "ids": jaxmp.generate(model, data.ids[:3], max_new_tokens=4, num_beams=2).ids.tolist(),
        "streamed": [ids.tolist() for ids in jaxmp.stream(model, data.ids[:3], max_new_tokens=4, do_sample=True)],
        "refusal": refusal,
    }


if __name__ == "__main__":
    address, rank, source, folder = sys.argv[1:]
    assert jaxmp.join_hosts(address, 2, int(rank)) == jaxmp.join_hosts() == 2
    mesh = jaxmp.make_mesh(data=2, model=2)
    assert [[device.process_index for device in row] for row in mesh.devices] == [[0, 0], [1, 1]]
    assert [device.process_index for device in jaxmp.make_mesh(model=2).devices.flat] == [0, 1]
    Path(folder, f"{rank}.json").write_text(json.dumps(work(source, Path(folder), mesh, jaxmp.make_mesh(model=4))))
