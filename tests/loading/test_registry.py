"""Registration with the Auto classes, and the ways to place a model."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import transformers

from ..helpers import assert_close, image, read_json, user
from ..properties.test_01_official_in import GOLDENS
from ..tiny import TINY_MODELS

AUTO_CLASSES = (
    "AutoConfig",
    "AutoProcessor",
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
)


@pytest.mark.parametrize("trust", [None, True, False])
@pytest.mark.parametrize("model", [name for name in TINY_MODELS if not name.startswith("smolvlm")])
def test_our_classes_win_and_no_code_of_the_repository_runs(checkpoints, model, trust, tmp_path):
    tiny = checkpoints(model)
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "remote.py").write_text("raise SystemExit('the code of the repository ran')")
    remote = dict.fromkeys(AUTO_CLASSES, "remote.Class")
    changes = {"config.json": {"auto_map": remote}, "processor_config.json": {"auto_map": remote}}
    own_tokenizer = type(tiny.spec.build()[1].tokenizer).__module__.startswith("polyvlm.")
    if own_tokenizer:
        changes["tokenizer_config.json"] = {"auto_map": {"AutoTokenizer": ["remote.Class", None]}}
    for name, change in changes.items():
        (tmp_path / name).write_text(json.dumps(read_json(tmp_path / name) | change))

    for name in AUTO_CLASSES + ("AutoTokenizer",) * own_tokenizer:
        loaded = getattr(transformers, name).from_pretrained(tmp_path, trust_remote_code=trust)
        assert type(loaded).__module__.startswith("polyvlm."), name


@pytest.mark.parametrize("trust", [None, True])
@pytest.mark.parametrize("golden", GOLDENS)
def test_a_pipeline_on_official_files_asks_for_no_remote_code(golden, trust, shared, tmp_path, monkeypatch):
    folder = shutil.copytree(shared / "goldens" / golden / "checkpoint", tmp_path / "copy")
    folder.chmod(0o755)
    for module in re.findall(r'"(\w+)\.[A-Z]\w+"', "".join(file.read_text() for file in folder.glob("*config.json"))):
        (folder / f"{module}.py").write_text("raise SystemExit('the code of the repository ran')")
    monkeypatch.setattr("builtins.input", lambda question: pytest.fail(question))
    pipe = transformers.pipeline("image-text-to-text", model=str(folder), trust_remote_code=trust, device="cpu")
    [result] = pipe(text=[user(image(50, 40), "What?")], max_new_tokens=2)
    assert result["generated_text"][-1]["role"] == "assistant"


def test_a_subclass_loads_every_weight(tiny):
    subclass = type(f"My{type(tiny.model).__name__}", (type(tiny.model),), {})
    assert_close(subclass.from_pretrained(tiny.folder).state_dict(), tiny.model.state_dict(), 0)


def test_the_stock_class_is_not_affected(onevision):
    stock = transformers.LlavaOnevisionForConditionalGeneration
    model, report = stock.from_pretrained(onevision.folder, output_loading_info=True)
    assert not any(report.values())
    assert type(model.config) is transformers.LlavaOnevisionConfig


def test_the_auto_class_for_speech_gives_transformers_omni(checkpoints, monkeypatch):
    stock = transformers.Qwen2_5OmniForConditionalGeneration
    monkeypatch.setattr(stock, "from_pretrained", lambda *_, config, **__: config)  # There is no talker to load.
    config = transformers.AutoModelForTextToWaveform.from_pretrained(checkpoints("qwen2.5-omni").folder)
    expected = stock.config_class.from_pretrained(checkpoints("qwen2.5-omni").folder)
    assert (type(config), config.to_dict() | {"_name_or_path": ""}) == (type(expected), expected.to_dict())


@pytest.mark.slow
def test_importing_replaces_no_function_of_the_config_class(tmp_path):
    script = "import polyvlm, transformers; print(transformers.PreTrainedConfig.from_json_file.__module__)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).startswith("transformers.")


@pytest.mark.slow
def test_importing_loads_no_optional_library(tmp_path):
    script = "import sys, polyvlm; print([m for m in ('av', 'peft', 'bitsandbytes') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "[]"
