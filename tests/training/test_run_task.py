"""The task that `polyvlm train` saves: what the run was really trained with."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from polyvlm.cli.main import main
from polyvlm.loading.run_record import RunRecord
from polyvlm.processors.core.task import Task
from polyvlm.training.plan import RunData, plan_run
from polyvlm.training.replies import in_key_order
from polyvlm.training.run_folder import RunFolder
from polyvlm.training.settings import Settings
from polyvlm.utils.errors import InputError

from ..helpers import read_json, write_video
from .runs import assert_same_weights, chat, command, interrupt, train, write_examples

pytestmark = pytest.mark.usefixtures("examples")

NAMED = ["prompt=question"]
PLAIN = {"enable_thinking": False}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a"]}
REASONED = "<think>\nIt purrs.\n</think>\n\ncat"


def row(question="Which?", answer="cat", **columns):
    return {"image": "0.png", "answer": answer, **columns} | ({"question": question} if question else {})


def planned(tiny, rows, inherited=None, skip_bad_rows=False, **settings):
    """The plan of a run on `rows`, from a model that has the task `inherited`."""
    write_examples("rows.jsonl", rows)
    if inherited:
        tiny.processor.with_task(inherited).save_pretrained("start")
        Path("start/config.json").write_bytes((tiny.folder / "config.json").read_bytes())
    Path("out").mkdir(exist_ok=True)
    requested = Settings("start" if inherited else str(tiny.folder), **settings)
    return plan_run(requested, RunData("rows.jsonl", skip_bad_rows=skip_bad_rows), RunFolder(Path("out")), False, 0)


def task_of(*arguments, **settings):
    return planned(*arguments, **settings).method.processor.task


@pytest.mark.parametrize(
    ("rows", "inherited", "settings", "expected"),
    [
        ([row(system="S"), row(system="S")], None, {}, Task("Which?", system="S")),
        ([row("A?", system="S"), row("B?")], None, {}, Task()),
        ([row("A?", system="S"), row("B?")], None, {"system": "T"}, Task(system="T")),
        ([row(None)], None, {"prompt": "P"}, Task("P")),
        ([row("A?"), row("B?")], None, {"prompt": "P", "columns": NAMED}, Task(None, "P", columns=NAMED)),
        ([row(None)], Task("P", system="S"), {}, Task("P", system="S")),
        ([row("A?", system="T"), row("B?", system="U")], Task("P", system="S"), {}, Task()),
        ([row(system="T")], Task("P", system="S"), {}, Task("Which?", system="T")),
        ([row(None)], Task(None, "Old", system="S"), {"prompt": "P", "system": ""}, Task("P")),
        ([row("A?"), row("B?")], Task(None, "P", "S", choices=["cat"]), {"task": "none"}, Task()),
        ([row()], Task(choices=["cat", "dog"]), {}, Task("Which?", choices=["cat", "dog"])),
        ([row(answer="A long caption.")], Task(choices=["cat", "dog"]), {}, Task("Which?")),
        ([row()], Task(schema=SCHEMA), {"choices": ["cat"]}, Task("Which?", choices=["cat"])),
    ],
)
def test_the_task_is_what_the_examples_ask(onevision, rows, inherited, settings, expected):
    assert task_of(onevision, rows, inherited, **settings) == expected


def test_options_that_all_examples_share_replace_the_inherited_ones(onevision):
    rows = [row(chat_template_kwargs={"fps": 1}), row(chat_template_kwargs={"fps": 1, "add_special_tokens": False})]
    assert task_of(onevision, rows, Task(processor_kwargs={"num_frames": 2})).processor_kwargs == {"fps": 1}


def test_bad_examples_do_not_decide_the_task(onevision):
    Path("broken.png").write_text("not a picture")
    rows = [row(), row("Another?", image="broken.png")]
    assert task_of(onevision, rows, skip_bad_rows=True) == Task("Which?")


@pytest.mark.parametrize("name", ["minicpm-v-4.5", "intern-s1-moe", "deepseek-v4-vision"])
def test_thinking_follows_the_replies(checkpoints, name):
    def options(answers, inherited=None, **settings):
        rows = [chat("Which?", answer) for answer in answers]
        return task_of(checkpoints(name), rows, inherited, **settings).processor_kwargs

    assert options(["cat", "<think>\n\n</think>\n\ncat"], Task(processor_kwargs={"enable_thinking": True})) == PLAIN
    assert options(["cat", REASONED]) == options(["cat"], thinking=True) == {"enable_thinking": True}


def test_a_model_that_hears_is_recorded_as_hearing_unless_it_trained_deaf(checkpoints):
    omni, deaf = checkpoints("qwen2.5-omni"), {"load_audio_from_video": False}
    assert task_of(omni, [row()]).processor_kwargs == {"use_audio_in_video": True}
    assert task_of(omni, [row()], Task(processor_kwargs=deaf)).processor_kwargs == deaf


@pytest.mark.parametrize(
    ("answers", "settings", "cause"),
    [
        (["cat", "Cat"], {"choices": ["cat"]}, "line 2: its reply 'Cat' is none of the choices"),
        (["cat", "bird"], {"inherited": Task(choices=["cat"])}, "pass another `--choices`"),
        (['{"a": 1, "b": "\\u00e9"}', '{"a": "1"}'], {"schema": SCHEMA}, "line 2: its reply breaks the schema at $.a"),
        (['{"a": 1}', "{'a': 1}"], {"schema": SCHEMA}, "line 2: its reply is not JSON"),
        (["cat", REASONED], {"choices": ["cat"]}, "line 2: its reply has reasoning"),
    ],
)
def test_a_reply_that_the_model_could_not_give_is_a_bad_example(minicpm, answers, settings, cause, capsys):
    with pytest.raises(InputError, match=r"^1 bad example"):
        planned(minicpm, [row(answer=answer) for answer in answers], **settings)
    assert cause in capsys.readouterr().err


def test_arguments_that_could_not_hold_are_refused(minicpm):
    with pytest.raises(InputError, match="--system would not be used"):
        planned(minicpm, [row(system="S")], system="T")
    with pytest.raises(InputError, match="no room for reasoning"):
        planned(minicpm, [row()], choices=["cat"], thinking=True)


def test_the_schemas_keys_follow_the_replies():
    listed = {"type": "array", "items": SCHEMA}
    assert list(in_key_order(listed, [[{"b": "", "a": 1}, {"a": 1}]])["items"]["properties"]) == ["b", "a"]
    assert list(in_key_order(SCHEMA, [{"b": "", "a": 1}, {"a": 1, "b": ""}])["properties"]) == ["a", "b"]


@pytest.mark.slow
def test_the_run_its_checkpoints_and_its_config_hold_the_task(model, capsys):
    write_examples("rows.jsonl", [row(None, "a, b"), row(None, "c", image="1.png")])
    Path("c.yaml").write_text("choices: ['a, b', c]\nsystem: Be brief.\nprompt: Which?\n")
    assert train(model, "out", "--config c.yaml --eval-data rows.jsonl --metric exact", "rows.jsonl") == 0
    expected = Task("Which?", system="Be brief.", choices=["a, b", "c"], processor_kwargs=PLAIN)
    assert Task.from_pretrained("out") == Task.from_pretrained("out/checkpoint-1") == expected
    assert expected.describe() in capsys.readouterr().out
    record = RunRecord.of_model("out/checkpoint-1")
    assert (Task(**record.task), record.media) == (expected, ["image"])
    assert record.results["first_eval_exact"] == 0.5  # Even the untrained model keeps to the choices.
    assert main(["train", "--config", "out/training.yaml", "--out", "again"]) == 0
    assert Task.from_pretrained("again") == expected


@pytest.mark.slow
def test_a_run_without_a_recorded_task_resumes_deaf_and_with_its_random_split(checkpoints, shared, monkeypatch):
    from polyvlm.training import plan, splits

    model, options = checkpoints("qwen2.5-omni").folder, "--max-steps 3 --eval-split 0.3 --accumulate 1"
    videos = [str(shared / "media/snd.mp4"), write_video("mute.mp4", 2, fps=2)]
    write_examples("examples.jsonl", [chat(f"<video>{n}?", videos=[videos[n % 2]]) for n in range(6)])
    with monkeypatch.context() as patch:  # As an earlier release began a run.
        patch.setattr(plan, "completed_task", lambda *_: Task(processor_kwargs={"use_audio_in_video": False}))
        patch.setattr(plan, "hold_out", lambda _, *arguments: sorted(splits.random_split(*arguments)))
        assert train(model, "unbroken", options) == 0
        interrupt(model, "out", options, 2)
    replace(RunRecord.read("out"), task=None).write(Path("out"))
    Path("out/held-out-rows.json").unlink()
    assert main(command(model, "out", options)) == 0
    assert_same_weights("out", "unbroken")
    assert read_json("out/task.json") == {"processor_kwargs": {"use_audio_in_video": False}}


@pytest.mark.slow
def test_grpo_samples_within_the_choices_of_the_task(model):
    Path("rewards.py").write_text(
        "def seen(completions, **_):\n"
        "    print(*(messages[0]['content'] for messages in completions), sep='\\n', file=open('seen.txt', 'a'))\n"
        "    return [0.0] * len(completions)\n"
    )
    Path("schema.json").write_text(json.dumps({"enum": ["cat", "dog"]}))
    assert train(model, "out", "--method grpo --reward rewards.py:seen --accumulate 1 --schema schema.json") == 0
    assert set(Path("seen.txt").read_text().split()) == {'"cat"', '"dog"'}
