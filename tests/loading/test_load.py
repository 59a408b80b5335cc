"""`polyvlm.load`."""

import pytest
import torch
from peft import get_peft_model

import polyvlm
from polyvlm import InputError
from polyvlm.cli.main import main

from ..helpers import assert_close, encode, pil_image, user


def test_a_folder_and_an_adapter(tiny, tmp_path):
    adapted = tiny.load()
    adapted = get_peft_model(adapted, polyvlm.lora_config(adapted, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    messages = tiny.conversations()[0]
    for source, expected in ((tiny.folder, tiny.model), (str(tmp_path), adapted)):
        model, processor = polyvlm.load(source, dtype=torch.float32)
        assert (type(model), type(processor), model.training) == (type(tiny.model), type(tiny.processor), False)
        assert_close(model(**encode(processor, messages)).logits, expected(**tiny.inputs(messages)).logits)


@pytest.mark.parametrize("name", ["smolvlm", "llava-onevision"])
@pytest.mark.parametrize(("quantize", "layer"), [("4bit", "Linear4bit"), ("8bit", "Linear8bitLt")])
def test_options(checkpoints, name, quantize, layer):
    model, processor = polyvlm.load(checkpoints(name).folder, quantize=quantize, dtype="bfloat16", modalities=[])
    assert type(model.get_decoder().layers[0].mlp.up_proj).__name__ == layer
    assert (model.lm_head.weight.dtype, model.config.loaded_modalities) == (torch.bfloat16, ())
    assert model(**encode(processor, [user("Hi")])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "4"}, "4bit, 8bit, w8a8"), ({"dtype": "fp16"}, "float16"), ({"modalities": ["audio"]}, "audio")],
)
def test_bad_options(onevision, options, cause):
    with pytest.raises(InputError, match=cause):
        polyvlm.load(onevision.folder, **options)


def test_chat_without_a_model_uses_the_default_and_says_so(checkpoints, tmp_path, monkeypatch, capsys):
    folder, file = str(checkpoints("smolvlm").folder), str(tmp_path / "no extension")
    monkeypatch.setattr("polyvlm.cli.chat.DEFAULT_MODEL", folder)
    pil_image(40, 30).save(file, "PNG")
    for files in ([], [file], [file, file]):
        options = [*files, "--prompt", "What?", "--max-new-tokens", "4"]
        assert main(["chat", folder, *options]) == 0
        named = capsys.readouterr()
        assert main(["chat", *options]) == 0
        assert capsys.readouterr() == (named.out, f"No model is named, so this uses {folder}.\n")
    assert main(["chat", "gone.JPG"]) == 1
    assert "'gone.JPG': there is no such file" in capsys.readouterr().err
