"""`train --fields`, and the choices that class folders give: what is saved, and that later commands need no flag."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import torch

from polyvlm import InputError
from polyvlm.cli.main import main
from polyvlm.data.fields import fields_reply
from polyvlm.inference.constraints import GrammarProcessor
from polyvlm.inference.prompts import grammar_of
from polyvlm.processors.core.fields import fields_schema
from polyvlm.processors.core.task import Task
from polyvlm.training.plan import RunData, plan_run
from polyvlm.training.run_folder import RunFolder
from polyvlm.training.settings import Settings

from ..helpers import read_json, read_lines
from ..serving.common import serving, text
from .runs import train
from .test_run_task import row, task_of

pytestmark = pytest.mark.usefixtures("examples")

FIELDS, PROMPT = ["shop", "total"], "Extract these fields as JSON: shop, total."
CELLS = {"shop": "Café", "total": "8.20"}


@pytest.mark.parametrize(
    ("questions", "inherited", "settings", "expected"),
    [
        ([None, None], Task("Old", choices=["cat"]), {}, Task(PROMPT, fields=FIELDS)),
        ([None, None], None, {"prompt": "P"}, Task("P", fields=FIELDS)),
        ([None, None], Task("P", fields=["Shop", "Total"]), {}, Task("P", fields=["Shop", "Total"])),
        (["A?", "B?"], None, {}, Task(None, PROMPT, fields=FIELDS)),
    ],
)
def test_the_task_of_fields(onevision, questions, inherited, settings, expected):
    rows = [row(question, **CELLS) for question in questions]
    assert task_of(onevision, rows, inherited, fields=FIELDS, **settings) == expected


def test_fields_and_other_constraints_exclude_each_other(tmp_path):
    task = Task("P", fields=FIELDS)
    assert task.override(choices=["a"]) == Task("P", choices=["a"])
    assert task.override(fields=["total"]) == Task(None, "Extract these fields as JSON: total.", fields=["total"])
    with pytest.raises(InputError, match="fields do not go with a schema or choices"):
        task.override(fields=FIELDS, choices=["a"])
    Task("P", choices=["a"]).save_pretrained(tmp_path)
    assert (tmp_path / "task.json").read_text() == '{\n  "prompt": "P",\n  "choices": [\n    "a"\n  ]\n}\n'


def follows_the_schema(processor, reply):
    """Whether constrained decoding allows each token that training labels for `reply`."""
    messages = [{"role": "user", "content": "Read it."}, {"role": "assistant", "content": reply}]
    options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template(messages, enable_thinking=False, **options)
    ids = batch["input_ids"][batch["assistant_masks"].bool()]
    mask = GrammarProcessor(grammar_of(fields_schema(FIELDS), None), processor, [int(ids[-1])])
    scores = torch.zeros(1, len(processor.tokenizer))
    return all(mask(ids[None, :count], scores)[0, token] == 0 for count, token in enumerate(ids))


def test_the_schema_allows_the_tokens_that_training_teaches_and_no_other_spelling(tiny):
    for cells in (CELLS, {"shop": 'A "B"\n\\ 東京.', "total": None}):
        assert follows_the_schema(tiny.processor, fields_reply(cells))
    others = ['{"shop":"a", "total": "1"}', '{"total": "1", "shop": "a"}', '{"shop": "", "total": "1"}']
    for reply in (*others, '{"shop": "a", "total": 1}', '{"shop": "a"}', '{"shop": "a",\n "total": "1"}'):
        assert not follows_the_schema(tiny.processor, reply)


def test_class_folders_become_the_choices(onevision, capsys):
    for label in ("dog", "cat"):
        Path("photos", label).mkdir(parents=True)
        shutil.copy("0.png", f"photos/{label}")
    Path("out").mkdir()

    def choices(**settings):
        requested = Settings(str(onevision.folder), prompt="Which?", **settings)
        return plan_run(requested, RunData("photos"), RunFolder(Path("out")), False, 0).method.processor.task.choices

    assert choices(choices=["owl", "dog", "cat"]) == ["owl", "dog", "cat"]
    assert "class labels" not in capsys.readouterr().out
    assert choices() == ["cat", "dog"]
    assert "The 2 class labels are saved as the task's choices" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_with_fields_needs_no_flag_afterwards(onevision, capsys):
    Path("t.csv").write_text("file,Total,shop\n0.png,8.20,Café\n0.png,1,\n", encoding="utf-8")
    Path("new.csv").write_text("file\n0.png\n")
    assert train(onevision.folder, "run", "--fields shop,total", "t.csv") == 0
    assert main(["train", "--config", "run/training.yaml", "--out", "again"]) == 0
    assert main(["export", "run", "export", "--no-check"]) == 0
    for model in ("run", "again", "export"):
        task = read_json(f"{model}/task.json")
        assert (task["prompt"], task["fields"], task["schema"]) == (PROMPT, FIELDS, fields_schema(FIELDS))
    assert "with these fields in this order" in Path("export/README.md").read_text()

    short = ["--max-new-tokens", "12", "--no-compile"]
    assert main(["eval", "run", "t.csv", "--out", "scores", "--metric", "exact", *short]) == 0
    lines = read_lines("scores/predictions.jsonl")
    assert [json.loads(line["references"][0]) for line in lines] == [CELLS, {"shop": None, "total": "1"}]
    assert lines[0]["prediction"].startswith('{"shop": ')
    assert main(["predict", "export", "new.csv", "--out", "p.jsonl", *short]) == 0
    assert read_lines("p.jsonl")[0]["prediction"] == lines[0]["prediction"]
    capsys.readouterr()
    assert main(["chat", "run", "0.png", "--prompt", "", "--temperature", "0", *short]) == 0
    assert capsys.readouterr().out.strip() == lines[0]["prediction"].strip()
    with serving("run") as client:
        url = f"data:image/png;base64,{base64.b64encode(Path('0.png').read_bytes()).decode()}"
        assert text(client, [{"type": "image_url", "image_url": {"url": url}}], max_tokens=12) == lines[0]["prediction"]
