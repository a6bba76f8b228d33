"""TRL's side of the fine-tuning races: `SFTTrainer` or `DPOTrainer`, on jaxmp's examples and in its order."""

import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import peak_memory
from benchmarks.jobs import FineTuning, Settings


def train(job: FineTuning) -> Result:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    examples = Dataset.from_list(json.loads(Path(job.examples).read_text()))
    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter() - start)

    settings = _get_settings(job) | {"train_sampling_strategy": "sequential", "logging_steps": 1, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as out:
        config = (DPOConfig if job.dpo else SFTConfig)(out, **settings | job.settings)
        start = time.perf_counter()
        trainer = (DPOTrainer if job.dpo else SFTTrainer)(
            model, args=config, train_dataset=examples, callbacks=[Clock()]
        )
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"ends": ends, "losses": losses, "memory": peak_memory()}


def train_and_save(job: FineTuning, output_directory: str) -> Result:
    """What `jaxmp train --task seq2seq` does: load, tokenise, train, and save the weights and the optimiser state."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    sources, targets = job.read_texts()
    examples = Dataset.from_dict({"prompt": sources, "completion": [f" {target}" for target in targets]})
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
        args=SFTConfig(output_directory, **_get_settings(job)),
        train_dataset=examples,
        processing_class=AutoTokenizer.from_pretrained(job.model),
    )
    metrics = trainer.train().metrics
    memory = torch.cuda.max_memory_allocated() if job.on_gpu else peak_memory()
    return {"memory": memory, "training_seconds": metrics["train_runtime"]}


def _get_settings(job: FineTuning) -> Settings:
    return {
        "use_cpu": not job.on_gpu,
        "bf16": job.on_gpu,
        "gradient_checkpointing": False,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch // job.settings.get("gradient_accumulation_steps", 1),
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "weight_decay": job.weight_decay,
        "max_grad_norm": job.clip,
        "report_to": "none",
        "disable_tqdm": True,
    }
