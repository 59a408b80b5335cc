"""A damaged checkpoint is refused, and never leaves random weights."""

import json
import re
import shutil

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

from polyvlm import InputError, load, lora_config

from ..helpers import read_json

UP = "up_proj|w3"


def altered(checkpoint, folder, pattern, change=None):
    """Copy a checkpoint, with the first tensor that matches `pattern` changed or dropped. Returns its name."""
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    tensors = load_file(checkpoint.folder / "model.safetensors")
    name = next(name for name in sorted(tensors) if re.search(pattern, name))
    tensor = tensors.pop(name)
    save_file(tensors | ({name: change(tensor).contiguous()} if change else {}), folder / "model.safetensors")
    return name


def test_a_missing_tensor(tiny, tmp_path):
    for pattern in ("embed_tokens|^embed", UP, r"vis|vpm"):
        name = altered(tiny, tmp_path, pattern)
        with pytest.raises(InputError, match="experts" if "experts" in name else re.escape(name)):
            AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    with pytest.raises(InputError, match="lacks 1 weights"):
        (type(tiny.model.base_model) if tiny.model.config.stock_class else AutoModel).from_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path, modalities=()).config.loaded_modalities == ()


def test_a_wrong_shape(tiny, tmp_path):
    name = altered(tiny, tmp_path, "embed_tokens|^embed", lambda tensor: tensor[:-1])
    with pytest.raises(InputError, match=f"wrong shape. `{re.escape(name)}` has"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize("change", [None, lambda tensor: tensor[:-2]], ids=["missing", "misshapen"])
def test_quantizing_hides_no_error(onevision, tmp_path, bits, change):
    altered(onevision, tmp_path, UP, change)
    with pytest.raises(InputError, match="up_proj"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=BitsAndBytesConfig(**{bits: True}), device_map="cpu"
        )


def test_offloading_hides_no_missing_tensor(onevision, tmp_path):
    altered(onevision, tmp_path / "model", UP)
    with pytest.raises(InputError, match="up_proj"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map={"": "disk"}, offload_folder=tmp_path)


def test_an_adapter_hides_no_error_of_its_base(onevision, tmp_path):
    base = shutil.copytree(onevision.folder, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    get_peft_model(model, lora_config(model)).save_pretrained(tmp_path / "adapter")
    shutil.rmtree(base)
    altered(onevision, base, UP)
    with pytest.raises(InputError, match="lacks 1 weights"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_a_missing_or_truncated_shard(onevision, tmp_path):
    onevision.model.save_pretrained(tmp_path, max_shard_size="50KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    for fault in (lambda: shard.write_bytes(shard.read_bytes()[:-9]), shard.unlink):
        fault()
        with pytest.raises(InputError, match=shard.name) as caught:
            AutoModelForCausalLM.from_pretrained(tmp_path)
        assert isinstance(caught.value, OSError)


def test_an_encoder_that_was_not_saved_cannot_be_asked_for(onevision, tmp_path):
    onevision.load(modalities=()).save_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(InputError, match="`modalities`"):
        AutoModelForCausalLM.from_pretrained(tmp_path, modalities=("image",))


def test_a_subclass_may_add_a_head(onevision):
    class Scorer(type(onevision.model)):
        def __init__(self, config):
            super().__init__(config)
            self.score = torch.nn.Linear(4, 1, bias=False)

    assert Scorer.from_pretrained(onevision.folder, output_loading_info=True)[1]["missing_keys"] == {"score.weight"}


def test_an_unsupported_version(minicpm, tmp_path):
    shutil.copytree(minicpm.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(read_json(tmp_path / "config.json") | {"version": 9.9}))
    for auto_class in (AutoModelForCausalLM, AutoProcessor):
        with pytest.raises(InputError, match=r"9\.9 is not supported"):
            auto_class.from_pretrained(tmp_path)


@pytest.mark.parametrize("still_named", [False, True])
def test_a_tokenizer_without_a_placeholder(tiny, tmp_path, still_named):
    """A token that the settings still name is appended to the vocabulary, under an id that the model does not know."""
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    token = [token for token in tiny.processor.placeholders if token != "<unk>"][-1]

    def without_token(entry):
        if entry.get("content") == token:
            return entry | {"content": "<|other|>"}
        kept = {key: value for key, value in entry.items() if still_named or value != token}
        return {"<|other|>" if key == token else key: value for key, value in kept.items()}

    for file in tmp_path.glob("*token*.json"):
        file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8"), object_hook=without_token)))
    with pytest.raises(InputError, match="tokenizer"):
        load(tmp_path)
