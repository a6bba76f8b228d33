"""Preference tuning, against TRL's `DPOTrainer`."""

import json

import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.analysis.target import has_gpu_compiler
from jaxmp.cli.main import main
from jaxmp.tasks import DPO
from jaxmp.training.feed import shuffled
from tests.helpers import (
    GLM_TOKENIZER,
    TEXTS,
    TINY_LLAMA,
    TINY_T5,
    assert_close,
    chat_tokenizer,
    convert,
    load_case,
    logged,
    mesh,
    read_lines,
    run,
    tiny,
    with_random_adapters,
    write_lines,
)
from tests.marks import slow

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PLAIN = [
    {"prompt": " ".join(words[:cut]), "chosen": f" {' '.join(words[cut:])}", "rejected": f" {words[-cut]} the"}
    for words in map(str.split, TEXTS)
    for cut in (2, 6)
]
KEYS = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins", "chosen_reward": "rewards/chosen"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


CHATS = [
    {
        "prompt": [user("why"), assistant("music"), user(row["prompt"])][number % 2 * 2 :],
        "chosen": [assistant(row["chosen"].strip())],
        "rejected": [assistant(row["rejected"].strip())],
    }
    for number, row in enumerate(PLAIN)
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder that transformers opens too."""
    folder = tmp_path_factory.mktemp("dpo")
    model = tiny(TINY_LLAMA.replace(vocab_size=331, eos_token_id=2, init_std=0.1))
    model.tokenizer = jaxmp.load_tokenizer(chat_tokenizer(folder / "tokenizer", TEMPLATE, pad_token="<|end|>"))
    jaxmp.save(model, folder / "ours")
    convert(folder / "ours", folder / "hf", "--to", "hf")
    return folder / "hf"


def trained(model, records, out, steps=10, **options):
    optimizer = jaxmp.AdamW(2e-4, weight_decay=0)
    DPO().train(model, records, out=out, steps=steps, batch_size=4, log_interval=1, optimizer=optimizer, **options)
    return logged(out)


def curve(rows, keys=KEYS):
    return [[row[key] for key in keys] for row in rows]


def trl_rows(source, records, folder, adapter=None):
    """Ten steps on the batches that jaxmp's run has."""
    trl = pytest.importorskip("trl")
    import datasets
    import peft

    from tests.oracles import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    order = shuffled(len(records), 4, seed=0)
    seen = datasets.Dataset.from_list([records[index] for step in range(10) for index in order(step)])
    config = trl.DPOConfig(
        folder,
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"},
        **{"max_steps": 10, "per_device_train_batch_size": 4, "learning_rate": 2e-4, "lr_scheduler_type": "constant"},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    trainer = trl.DPOTrainer(model, args=config, train_dataset=seen)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


@pytest.mark.slow
@pytest.mark.parametrize(("records", "lora"), [(PLAIN, False), (CHATS, True)], ids=["texts, whole", "chats, LoRA"])
def test_the_curve_is_trls_on_one_device_and_on_a_mesh(records, lora, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def model_on(shape):
        model = jaxmp.load(source, mesh=mesh(shape), config={"dropout": 0.1})
        return jaxmp.add_lora(model, 4, targets="all") if lora else model

    if lora:
        jaxmp.save(model_on("1x1"), tmp_path / "adapter", adapter_only=True)
        convert(tmp_path / "adapter", tmp_path / "peft", "--to", "peft")
    theirs = trl_rows(source, records, tmp_path / "trl", tmp_path / "peft" if lora else None)
    single = trained(model_on("1x1"), records, tmp_path / "one", pack=False)
    assert_close(curve(single), curve(theirs, KEYS.values()), 2e-4)
    # In the first step the rewards are 0, but for rounding.
    assert [row["reward_accuracy"] for row in single[1:]] == [row["rewards/accuracies"] for row in theirs[1:]]
    assert single[0]["loss"] == pytest.approx(np.log(2)) and single[-1]["loss"] < 0.67

    split = trained(model_on("2x3"), records, tmp_path / "six", microbatches=1 + lora)
    assert_close(curve(split), curve(single), 2e-4)


def test_the_reference_is_the_model_as_it_starts_and_a_new_lora_needs_no_copy(source):
    def reference_of(model):
        return DPO().frozen_in_training(model, None, None).get("reference")

    assert reference_of(jaxmp.add_lora(jaxmp.load(source), 2)) is None
    assert reference_of(jaxmp.add_lora(jaxmp.load(source), 2, modules_to_save="norm")) is not None
    model = with_random_adapters(jaxmp.add_lora(jaxmp.load(source), 2))
    reference = reference_of(model)
    assert reference.embedding.weight.get_value() is model.embedding.weight.get_value()
    _, _, metrics = nnx.jit(DPO().loss)(model, next(DPO().batches(model, PLAIN)), reference)
    assert metrics["chosen_reward"][0] == 0


@pytest.mark.slow
def test_the_command_resumes_on_another_mesh_and_evaluates(source, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", CHATS)
    job = ["train", "--task", "dpo", "--model", source, "--data", data, "--eval-data", data, "--beta", 0.5]
    job += ["--batch-size", 6, "--lr", 1e-3, "--log-interval", 1, "--no-pack"]
    whole = json.loads(run(main, *job, "--steps", 4, "--mesh", "data=1", "--out", tmp_path / "one", "--json").stdout)
    run(main, *job, "--steps", 2, "--mesh", "data=1", "--out", tmp_path / "run")
    run(main, "train", tmp_path / "run" / "options.toml", "--steps", 4, "--mesh", "model=2")
    assert_close(curve(logged(tmp_path / "run")), curve(logged(tmp_path / "one")), 1e-3)
    assert whole["eval_reward_margin"] > 0.5 and whole["eval_reward_accuracy"] > 0.8

    evaluate = ["eval", "--model", tmp_path / "one", "--data", data, "--mesh", "data=1", "--batch-size", 6]
    assert "--reference" in run(main, *evaluate, code=1).stderr
    flags = "--reference", source, "--predictions", tmp_path / "p.jsonl", "--json"
    assert_close(json.loads(run(main, *evaluate, *flags).stdout)["loss"], whole["eval_loss"])
    margins = [row["chosen_reward"] - row["rejected_reward"] for row in read_lines(tmp_path / "p.jsonl")]
    assert_close(np.mean(margins), whole["eval_reward_margin"])


@pytest.mark.slow
def test_a_cell_that_runs_again_never_takes_trained_weights_for_the_reference(source, tmp_path):
    adapted = jaxmp.add_lora(jaxmp.load(source), 2)
    trained(adapted, PLAIN[:1] * 4, tmp_path / "lora", steps=2)
    assert trained(adapted, PLAIN[:1] * 4, tmp_path / "lora", steps=3)[-1]["reward_margin"] > 0

    whole = jaxmp.load(source)
    trained(whole, PLAIN[:1] * 4, tmp_path / "whole", steps=2)
    assert trained(whole, PLAIN[:1] * 4, tmp_path / "whole", steps=3)[-1]["reward_margin"] > 0
    with pytest.raises(JaxmpError, match="a different frozen model 'reference'"):
        trained(jaxmp.load(tmp_path / "whole"), PLAIN[:1] * 4, tmp_path / "whole", steps=4)


@pytest.mark.parametrize(("family", "shape"), [slow("t5", "1x2"), slow("glm", "stage=2")])
def test_other_families_learn_the_preference(family, shape, source, tmp_path):
    if family == "t5":
        model = tiny(TINY_T5.replace(vocab_size=331), shape)
        model.tokenizer = jaxmp.load_tokenizer(source)
    else:
        model = load_case("glm-mp1", shape, tokenizer=GLM_TOKENIZER)
    rows = trained(model, PLAIN[:4], tmp_path, steps=4)
    assert rows[0]["loss"] == pytest.approx(np.log(2), abs=1e-5) and rows[-1]["reward_accuracy"] == 1


def rows_of(model, record, **options):
    batch = next(DPO(**options).batches(model, [record]))
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [user("why"), assistant("cat")], "rejected": [user("why"), assistant("rain")]},
        {"prompt": "why", "chosen": [user("why"), assistant("cat")], "rejected": [user("why"), assistant("rain")]},
        {"prompt": "why", "chosen": [assistant("cat")], "rejected": [assistant("rain")]},
        {"prompt": [user("why")], "chosen": "cat", "rejected": "rain"},
        {
            "conversations": [{"from": "human", "value": "why"}],
            "chosen": {"from": "gpt", "value": "cat"},
            "rejected": {"from": "gpt", "value": "rain"},
        },
    ],
    ids=["implicit", "ultrafeedback", "text prompt", "text answers", "sharegpt"],
)
def test_the_layouts_of_a_conversation_are_alike(record, source):
    model = jaxmp.load(source)
    wanted = rows_of(model, {"prompt": [user("why")], "chosen": [assistant("cat")], "rejected": [assistant("rain")]})
    assert rows_of(model, record) == wanted
    assert rows_of(model, {"question": "why", "chosen": "cat", "rejected": "rain"}, chat=True) == wanted


def test_no_part_of_a_prompt_is_dropped_in_silence(source):
    model, earlier = jaxmp.load(source), [user("night"), assistant("music")]
    answers = {"chosen": [user("why"), assistant("cat")], "rejected": [user("why"), assistant("rain")]}
    whole = {name: earlier + turns for name, turns in answers.items()}
    assert rows_of(model, {"prompt": earlier, **answers}) == rows_of(model, whole)

    texts = {"chosen": " cat", "rejected": " rain"}
    assert rows_of(model, {"instruction": "a", "input": "b", **texts}) == rows_of(model, {"prompt": "a\nb", **texts})
    with pytest.warns(JaxmpWarning, match="'input' is left out"):
        rows_of(model, {"prompt": "a", "input": "b", **texts})


def test_a_prompt_is_found_in_whole_texts_and_truncated_alike_for_both(source):
    model = jaxmp.load(source)
    wanted = rows_of(model, {"prompt": "The cat", "chosen": " slept", "rejected": " stopped"})
    assert rows_of(model, {"chosen": "The cat slept", "rejected": "The cat stopped"}) == wanted

    record = {"system": "night", "prompt": TEXTS[0], "chosen": TEXTS[1], "rejected": "rain"}
    rows = rows_of(model, record, source_length=9, target_length=5)
    (chosen, rejected), labels = rows["input_ids"][0], np.array(rows["labels"][0])
    assert chosen[:9] == rejected[:9] and (labels >= 0).argmax(1).tolist() == [9, 9] and (labels[0] >= 0).sum() == 5
    with pytest.warns(JaxmpWarning, match="both answers have the same tokens.*--target-length"):
        rows_of(model, {"prompt": "The", "chosen": " cat slept", "rejected": " cat stopped"}, target_length=1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "has no 'rejected', only prompt, chosen"),
        ({"prompt": "a", "chosen": "b", "rejected": 3}, "has 3 as its 'rejected', which must be text"),
        ({"chosen": " b", "rejected": " c"}, "has no prompt"),
        ({"prompt": "a", "chosen": [], "rejected": "c"}, "An answer has no turns"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("b")]}, "must first differ"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["x.png"]}, "read only text"),
    ],
)
def test_a_bad_record_is_named_before_the_model_is_loaded(record, message, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [PLAIN[0], record])
    said = run(main, "train", "--task", "dpo", "--model", "none", "--data", data, "--dry-run", code=1).stderr
    assert "line 2" in said and message in " ".join(said.split())


def test_a_dry_run_shows_both_answers(source, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", CHATS[1:])
    shown = json.loads(
        run(main, "train", "--task", "dpo", "--model", source, "--data", data, "--dry-run", "--json").stdout
    )
    start = "<s><|start|>user\nThe cat slept in the garden,<|end|>\n<|start|>assistant\n"
    assert shown["first_example"] == (
        f"Chosen:\n{start}⟦and nobody knew why.<|end|>\n⟧\n\nRejected:\n{start}⟦the the<|end|>\n⟧"
    )


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")
def test_llama_3_8b_with_lora_fits_one_h100_at_two_pairs_of_2048_tokens():
    ids = np.zeros((2, 2, 2048), np.int32)
    job = {"loss_fn": DPO().loss, "batch": {"input_ids": ids, "labels": ids}, "lora_rank": 16, "lora_targets": "all"}
    found = jaxmp.plan("llama-3-8b", gpus="1xH100", mesh={}, dtype="bfloat16", runner="scanned", **job)
    assert found.fits and 16e9 < found.memory["weights"] < 16.5e9  # one copy
