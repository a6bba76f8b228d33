"""lm-evaluation-harness scores a jaxmp model as it does the same one in transformers."""

import pytest

import jaxmp
from tests.helpers import TEXTS, assert_close, chat_tokenizer, write_lines
from tests.oracles import transformers
from tests.tasks.test_dpo import TEMPLATE

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 330, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES, hidden_size=48, intermediate_size=50, num_hidden_layers=2, num_attention_heads=6, initializer_range=0.3
    ),
    "t5": transformers.T5Config(**SIZES, d_model=32, d_kv=8, d_ff=50, num_layers=1, decoder_start_token_id=0),
}
DOCS = [
    {"question": text[:cut], "choices": [text[cut:], " rain", " the"], "answer": 0, "text": " ".join([text] * 3)}
    for text in TEXTS[:3]
    for cut in (7, 40)
]
TASKS = {
    "multiple_choice": {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_text": "question",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
    },
}


def answers(back_end, kinds, folder, **options):
    from lm_eval.tasks import TaskManager

    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(write_lines(folder / "docs.jsonl", DOCS))}}
    data["dataset_kwargs"]["cache_dir"] = str(folder / "cache")
    tasks = [{"task": kind, "output_type": kind, "test_split": "train", **data, **TASKS[kind]} for kind in kinds]
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(back_end, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)
    return {
        kind: [answer for sample in found["samples"][kind] for answer in sample["filtered_resps"]] for kind in kinds
    }


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("llama", True), ("t5", False)])
def test_the_answers_are_those_of_its_transformers_back_end(family, chat, tmp_path, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    import jaxmp.harness  # noqa: F401 (it registers the name)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    folder = chat_tokenizer(tmp_path / "model", TEMPLATE, pad_token="<|end|>")
    transformers.set_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    kind.from_config(CONFIGS[family]).save_pretrained(folder)
    kinds, length = (["multiple_choice"], 64) if chat else (list(TASKS), 16)  # 16 truncates, and makes several windows

    peer = HFLM(str(folder), device="cpu", dtype="float32", max_length=length)
    theirs = answers(peer, kinds, tmp_path, apply_chat_template=chat)
    arguments = f"pretrained={folder},max_length={length},model=4,data=2"
    ours = answers(
        "jaxmp", kinds, tmp_path, model_args=arguments, batch_size=4, device="cuda", apply_chat_template=chat
    )
    assert len(ours["multiple_choice"]) == 18
    assert_close(ours["multiple_choice"], theirs["multiple_choice"], 2e-4)
    if not chat:
        assert_close(ours["loglikelihood_rolling"], theirs["loglikelihood_rolling"], 1e-3)
        assert ours["generate_until"] == theirs["generate_until"]


def test_a_greedy_continuation_is_known_as_one():
    from jaxmp.harness import HarnessModel
    from tests.helpers import shared_case

    model, context = shared_case("llama2-meta-mp2"), [1, 20, 30]
    out = jaxmp.generate(model, [context], max_new_tokens=3, min_new_tokens=3, length_penalty=0.0)
    greedy = out.ids[0].tolist()
    (score, is_greedy), (_, other) = HarnessModel(model)._score([(context, greedy), (context, [*greedy[:2], 5])])
    assert is_greedy and not other
    assert_close(score, out.scores[0])


def test_repeats_of_a_request_get_other_samples_at_any_batch_size():
    from lm_eval.api.instance import Instance

    from jaxmp.harness import HarnessModel
    from tests.helpers import shared_case

    requests = [
        Instance("generate_until", {}, ("the cat", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 6}), 0)
    ] * 4
    few, many = (HarnessModel(shared_case("llama2-meta-mp2"), batch_size=n).generate_until(requests) for n in (2, 4))
    assert few == many and len(set(few)) == 4
