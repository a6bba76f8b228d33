"""`jaxmp generate --input` and `jaxmp chat`."""

import shutil

import pytest

import jaxmp
from jaxmp.cli.main import main
from jaxmp.cli.opening import Pretrained
from jaxmp.decoding.conversation import Conversation
from jaxmp.tasks.chatting import _settled
from jaxmp.tasks.complete import complete
from jaxmp.tasks.prompts_file import Answers
from tests.chat_templates import SIMPLE
from tests.helpers import (
    GLM_TOKENIZER,
    TEXTS,
    chat_tokenizer,
    checkpoint,
    convert,
    edit_json,
    read_lines,
    run,
    shared_case,
    write_lines,
)
from tests.marks import slow
from tests.processes import finish, start, start_two, wait_until

HELLO = [{"role": "user", "content": "the cat"}]
ROWS = [
    *({"id": number, "prompt": text[: 5 + 6 * number], "more": {"é": [None]}} for number, text in enumerate(TEXTS[:6])),
    {"messages": HELLO, "text": "mine"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("chat")
    tokenizer = chat_tokenizer(top / "tokenizer", SIMPLE)
    convert(checkpoint("llama3-meta-mp2"), top / "model", "--tokenizer", tokenizer, "--to", "hf")
    return top / "model"


@pytest.fixture(scope="module")
def model(folder):
    return jaxmp.load(folder)


@pytest.fixture
def job(folder, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ROWS)
    files = ["--input", source, "--output", tmp_path / "out.jsonl"]
    return ["generate", "--model", folder, *files, "--no-chat", "--max-new-tokens", 6, "--batch-size", 3]


def wanted_rows(model, **options):
    prompts = [row.get("prompt") or row["messages"] for row in ROWS]
    *texts, last = (complete(model, [prompt], max_new_tokens=6, **options)[0] for prompt in prompts)
    rows = [row | {"text": text} for row, text in zip(ROWS, texts, strict=False)]
    return [*rows, {"messages": HELLO, "text.1": "mine", "text": last}]


@pytest.mark.parametrize("mesh", ["model=1", slow("data=2,model=3")])
def test_each_line_gets_the_answer_of_its_prompt_alone(mesh, job, model, tmp_path):
    said = run(main, *job, "--mesh", mesh).stderr
    assert read_lines(tmp_path / "out.jsonl") == wanted_rows(model) and "7/7" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_job_that_was_cut_off_continues_only_with_the_same_flags(job, model, tmp_path, monkeypatch):
    add = Answers.add

    def add_then_stop(answers, texts):
        add(answers, texts)
        if answers.written:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Answers, "add", add_then_stop)
        run(main, *job, code=130)
    output = tmp_path / "out.jsonl"
    count = len(read_lines(output))
    with output.open("a") as file:
        file.write(f'{{"id": {count}, "pro')
    before = output.read_bytes()

    assert "made with max_new_tokens=6, and not 7" in run(main, *job, "--max-new-tokens", 7, code=1).stderr
    with monkeypatch.context() as patch:
        patch.setattr("jaxmp.checkpoint.signature._sample", lambda tensor: tensor.read().ravel()[:8] + 1)
        assert "made with weights=" in run(main, *job, code=1).stderr
    assert output.read_bytes() == before
    assert f"has {count} of 7 answers" in run(main, *job).stderr
    assert read_lines(output) == wanted_rows(model)
    assert "has all 7 answers already" in run(main, *job).stderr


@pytest.mark.parametrize("content", ['{"text": "of another job"}\n', "notes without a newline", "\n"])
def test_another_file_is_never_overwritten(content, job, tmp_path):
    (tmp_path / "out.jsonl").write_text(content)
    assert "line 1, is not the answer" in run(main, *job, code=1).stderr
    assert (tmp_path / "out.jsonl").read_text() == content
    assert "would replace the prompts" in run(main, *job, "--output", tmp_path / "in.jsonl", code=1).stderr
    (tmp_path / "folder").mkdir()
    assert "is not a plain file" in run(main, *job, "--output", tmp_path / "folder", code=1).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "is not valid JSON"),
        ('{"question": "a"}', "has neither 'prompt' nor 'messages', only question"),
        ('{"prompt": 5}', "has 5 as its 'prompt'"),
        ('{"prompt": ""}', "has an empty 'prompt'"),
        ('{"messages": "a"}', "has 'messages' that are no list"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "cannot be used. It needs a user's turn"),
        ('{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', "has both"),
    ],
)
def test_a_damaged_line_is_named_before_the_model_is_loaded(line, message, job, tmp_path, monkeypatch):
    monkeypatch.delattr(Pretrained, "build")
    with (tmp_path / "in.jsonl").open("a") as file:
        file.write(line)
    assert f"in.jsonl, line 8, {message}" in run(main, *job, code=1).stderr
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
def test_blanks_are_filled_and_a_prompt_past_the_positions_is_named(tmp_path):
    prompts = ["老师说,[MASK]学", "老师说"]
    glm = ["--model", checkpoint("glm-mp1"), "--num-heads", 8, "--tokenizer", GLM_TOKENIZER, "--max-new-tokens", 4]
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    write_lines(tmp_path / "in.jsonl", [{"prompt": text} for text in [*prompts, "老师说" * 200]])
    assert "line 3, cannot be used" in run(main, "generate", *glm, *files, code=1).stderr
    assert not (tmp_path / "out.jsonl").exists()

    write_lines(tmp_path / "in.jsonl", [{"prompt": text} for text in prompts])
    run(main, "generate", *glm, *files)
    wanted = complete(shared_case("glm-mp1"), prompts, max_new_tokens=4)
    assert [row["text"] for row in read_lines(tmp_path / "out.jsonl")] == wanted


@pytest.mark.slow
def test_the_file_follows_the_generation_config_under_the_flags(job, folder, model, tmp_path):
    stop = wanted_rows(model, do_sample=True, temperature=0.5, min_p=0.1)[0]["text"][3:5]
    copy = shutil.copytree(folder, tmp_path / "model")
    settings = {"do_sample": True, "min_p": 0.1, "stop_strings": [stop]}
    edit_json(copy / "generation_config.json", **settings, temperature=2.0, max_new_tokens=3, typical_p=0.5)
    said = run(main, *job, "--model", copy, "--temperature", 0.5).stderr
    rows = read_lines(tmp_path / "out.jsonl")
    assert rows == wanted_rows(model, **settings, temperature=0.5) and len(rows[0]["text"]) <= 3
    assert "no option for typical_p" in said


@pytest.mark.slow
def test_a_killed_job_is_finished_by_two_processes(job, model, tmp_path):
    write_lines(tmp_path / "in.jsonl", ROWS * 60)
    output = tmp_path / "out.jsonl"
    process = start([*job, "--batch-size", 1], tmp_path / "log", devices=1)
    assert wait_until(lambda: output.exists() and output.stat().st_size, process), finish(process)
    process.kill()
    finish(process)
    assert output.read_bytes().count(b"\n") < 420
    for status, said in list(map(finish, start_two([*job, "--batch-size", 32, "--mesh", "data=2,model=2"], tmp_path))):
        assert status == 0, said
    assert read_lines(output) == wanted_rows(model) * 60


def test_chat_answers_each_line_after_the_earlier_turns(folder, model, monkeypatch):
    reused = []
    reply = Conversation.reply

    def noting(conversation, ids):
        yield from reply(conversation, ids)
        reused.append(conversation.reused)

    monkeypatch.setattr(Conversation, "reply", noting)
    lines = "the cat\n\nthe rain\n/reset\nthe cat\n/exit\nnever read\n"
    printed = run(main, "chat", "--model", folder, "--system", "music", "--max-new-tokens", 6, input=lines).stdout

    messages = [{"role": "system", "content": "music"}, *HELLO]
    first_length = len(model.tokenizer.encode_chat(messages))
    [first] = complete(model, [messages], max_new_tokens=6)
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "the rain"}]
    [second] = complete(model, [messages], max_new_tokens=6)
    assert printed == f"{first}\n{second}\n{first}\n".replace("\r\n", "\n")
    assert reused[0] == 0 and reused[1] >= first_length


def test_chat_shows_no_part_of_a_character_or_of_a_stop_string():
    stops = ["\nUser:", "END"]
    assert [_settled(text, stops) for text in ("a\nUs", "a E", "a\nUb", "a\ufffd")] == ["a", "a ", "a\nUb", "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "--num-beams", 2], "takes no --num-beams"),
        (["generate", "--input", "a.jsonl"], "--input and --output go together"),
        (["generate", "--input", "a", "--output", "b", "c"], "either in --input or on the command line"),
        (["generate", "--batch-size", 2, "c"], "--batch-size needs --input"),
    ],
)
def test_mistakes_in_the_flags(arguments, message, folder):
    assert message in run(main, *arguments, "--model", folder, code=1).stderr
