"""An adapter merged tensor by tensor gives the logits that PEFT gives unmerged."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

from polyvlm import InputError, lora_config
from polyvlm.utils.defaults import PARTS

from ..helpers import assert_close, encode, image, read_json, tensors_in, user
from ..modeling.test_adapters import write_official_adapter
from .common import export, logits_of, tune

pytestmark = pytest.mark.slow

QUESTION = [user(image(60, 40), "What is this?")]
LINEAR = ["q_proj", "v_proj", "fc1"]


def assert_merged(tiny, tuned, out, conversation=QUESTION):
    expected = tuned(**tiny.inputs(conversation)).logits
    plain = tiny.model(**tiny.inputs(conversation)).logits
    assert not torch.allclose(expected[..., : plain.shape[-1]], plain, atol=1e-3)
    assert_close(logits_of(out, conversation), expected)


def test_every_part_of_every_family(tiny, tmp_path):
    model = tiny.load()
    parts = [part for part in PARTS if model.base_model.lora_targets(part)]
    tuned = tune(model, lora_config(model, parts, r=2), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base", check=True)
    assert_merged(tiny, tuned, out, tiny.conversations()[-1])
    assert tensors_in(out).keys() == tensors_in(tiny.folder).keys()
    assert (out / "config.json").read_bytes() == (tiny.folder / "config.json").read_bytes()


OPTIONS = {
    "patterns": {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"layers\.1\..*v_proj": 11, "fc1": 1}},
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 5}},
    "dora": {"use_dora": True, "target_modules": [*LINEAR, "embed_tokens", "patch_embedding"]},
    "biases": {"bias": "all", "lora_bias": True},
    "tables and convolution": {"target_modules": ["embed_tokens", "lm_head", "patch_embedding"]},
    "modules to save": {"modules_to_save": ["multi_modal_projector", "image_newline", "lm_head", "input_layernorm"]},
    "tokens": {"trainable_token_indices": [3, 30, 31]},
    **{start: {"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")},
    "transposed": {"fan_in_fan_out": True},
    "some layers": {"layers_to_transform": [1], "exclude_modules": ["v_proj"], "lora_dropout": 0.5},
    "a matrix as a parameter": {"target_parameters": ["down_proj.weight"], "alpha_pattern": {"down_proj.weight": 7}},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(onevision, options, tmp_path):
    tuned = tune(onevision.load(), LoraConfig(**{"r": 2, "target_modules": LINEAR} | options), tmp_path / "adapter")
    assert_merged(onevision, tuned, export(tmp_path / "adapter", tmp_path / "out", check=True))


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": ["experts.down_proj"]},
        {
            "target_parameters": ["experts.down_proj", "experts.gate_up_proj"],
            "rank_pattern": {"experts.down_proj": 3},
            "alpha_pattern": {"experts.gate_up_proj": 5},
            "use_rslora": True,
        },
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    ],
    ids=["one", "patterns", "whole"],
)
@pytest.mark.parametrize("fused_on_disk", [False, True])
def test_experts(checkpoints, options, fused_on_disk, tmp_path):
    tiny = checkpoints("intern-s1-moe")
    tiny.load().save_pretrained(tmp_path / "base", save_original_format=not fused_on_disk)
    tiny.processor.save_pretrained(tmp_path / "base")
    tuned = tune(tiny.load(), LoraConfig(**{"r": 2, "target_modules": []} | options), tmp_path / "adapter")
    assert_merged(tiny, tuned, export(tmp_path / "adapter", tmp_path / "out", base_model=tmp_path / "base"))


TIED = {
    "neither": ({}, True),
    "lora on the embeddings": ({"target_modules": ["embed_tokens"]}, False),
    "lora on the head": ({"target_modules": ["lm_head"]}, False),
    "saved embeddings": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "saved and kept tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "lora and kept tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": ({"trainable_token_indices": [3, 30]}, True),
}


@pytest.mark.parametrize(("options", "stays_tied"), TIED.values(), ids=TIED)
def test_a_tied_head_is_untied_only_if_training_parted_it(onevision, options, stays_tied, tmp_path):
    tuned = tune(onevision.load(), LoraConfig(**{"r": 2, "target_modules": LINEAR} | options), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base")
    assert_merged(onevision, tuned, out)
    assert read_json(out / "config.json")["text_config"]["tie_word_embeddings"] == stays_tied
    assert tensors_in(out).keys() - tensors_in(onevision.folder).keys() == (
        set() if stays_tied else {"language_model.lm_head.weight"}
    )
    export(tmp_path / "adapter", tmp_path / "rounded", dtype="bfloat16", check=True)


@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-2.0", "qwen2.5-omni"])
def test_added_tokens_come_with_their_embeddings(name, checkpoints, tmp_path):
    tiny = checkpoints(name)
    model, processor = tiny.load(), AutoProcessor.from_pretrained(tiny.folder)
    processor.tokenizer.add_tokens([f"<new{number}>" for number in range(9)])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    tuned = tune(model, lora_config(model, r=2), tmp_path / "adapter", save_embedding_layers=True)
    processor.save_pretrained(tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base", check=True)
    question = [user(image(60, 40), "Is it <new8>?")]
    inputs = encode(processor, question)
    assert len(processor.tokenizer) - 1 in inputs.input_ids
    assert_close(logits_of(out, question), tuned(**inputs).logits)
    assert tensors_in(out).keys() == tensors_in(tiny.folder).keys()


def test_an_adapter_spelled_like_the_checkpoint(onevision, tmp_path):
    targets = r"(language_model\.model|vision_tower\.vision_model)\..*\.q_proj"
    merged = write_official_adapter(onevision, tmp_path / "adapter", ("q_proj.weight",), targets)
    assert_merged(onevision, merged, export(tmp_path / "adapter", tmp_path / "out", check=True))


def test_an_adapter_from_the_minicpm_authors_script(checkpoints, tmp_path):
    tiny, targets = checkpoints("minicpm-v-2.0"), r"llm\..*layers\.\d+\.self_attn\.(q_proj|v_proj)"
    whole = ("embed_tokens", "resampler", "vpm")
    merged = write_official_adapter(tiny, tmp_path / "adapter", ("q_proj.weight", "v_proj.weight"), targets, whole)
    assert_merged(tiny, merged, export(tmp_path / "adapter", tmp_path / "out", check=True))


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_on_scaled_embeddings(checkpoints, use_dora, tmp_path):
    tiny = checkpoints("minicpm-v-2.0")
    tuned = tune(tiny.load(), LoraConfig(r=2, target_modules=["embed_tokens"], use_dora=use_dora), tmp_path / "adapter")
    assert_merged(tiny, tuned, export(tmp_path / "adapter", tmp_path / "out"))


def test_sixteen_bit_weights_are_rounded_once(shared, tmp_path):
    base = shared / "goldens/intern-s1-moe/checkpoint"
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tuned = tune(model, lora_config(model, ["language", "experts"], r=2), tmp_path / "adapter")
    tuned.merge_and_unload().save_pretrained(tmp_path / "exact")
    exact = tensors_in(tmp_path / "exact")
    with pytest.warns(UserWarning, match="Rounding"):
        narrow = tensors_in(export(tmp_path / "adapter", tmp_path / "narrow", dtype="bfloat16"))
    wide = tensors_in(export(tmp_path / "adapter", tmp_path / "wide", dtype=torch.float32))
    torch.testing.assert_close(wide, exact, atol=1e-6, rtol=0)
    torch.testing.assert_close(narrow, {name: value.bfloat16() for name, value in wide.items()}, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "wide").dtype == torch.float32


def test_fp8_and_fp4_are_restored_before_merging(shared, tmp_path):
    base = shared / "goldens/deepseek-v4-vision/checkpoint-fp8"
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tuned = tune(model, lora_config(model, ["language", "experts"], r=2), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base", check=True)
    tensors, config = tensors_in(out), read_json(base / "config.json")
    assert tensors.keys() == {name for name in tensors_in(base) if not name.endswith(".scale")}
    assert {value.dtype for value in tensors.values()} == {torch.bfloat16, torch.float32, torch.int64}
    assert read_json(out / "config.json") == {
        k: config[k] for k in config.keys() - {"quantization_config", "expert_dtype"}
    } | {"torch_dtype": "float32"}
    expected = tuned(**encode(AutoProcessor.from_pretrained(base), QUESTION)).logits
    assert_close(logits_of(out, QUESTION), expected)


@pytest.mark.parametrize(
    "settings", [{"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}], ids=["4", "8"]
)
def test_a_bitsandbytes_checkpoint_stays_quantized_unless_an_adapter_is_merged(checkpoints, settings, tmp_path):
    tiny, base = checkpoints("intern-s1-moe"), tmp_path / "base"
    tiny.load(quantization_config=BitsAndBytesConfig(**settings), device_map="cpu").save_pretrained(base)
    tiny.processor.save_pretrained(base)
    torch.testing.assert_close(
        tensors_in(export(base, tmp_path / "copy", check=True)), tensors_in(base), atol=0, rtol=0
    )

    model = AutoModelForCausalLM.from_pretrained(base)
    tune(model, lora_config(model, ["language", "experts"], r=2), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", check=True)
    assert tensors_in(out).keys() == tensors_in(tiny.folder).keys()
    assert "quantization_config" not in read_json(out / "config.json")
    restored = AutoModelForCausalLM.from_pretrained(base).dequantize()
    assert_merged(tiny, PeftModel.from_pretrained(restored, tmp_path / "adapter"), out)


def edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "adapter_model.safetensors")
        change(weights, min(weights))
        save_file(weights, folder / "adapter_model.safetensors")

    return edit


def edit_config(**values):
    def edit(folder):
        (folder / "adapter_config.json").write_text(json.dumps(read_json(folder / "adapter_config.json") | values))

    return edit


def move(weights, name):
    for key in (name, name.replace("lora_A", "lora_B")):
        weights[key.replace(".0.", ".7.")] = weights.pop(key)


ERRORS = {
    "matches no weight": edit_weights(move),
    "lacks one of its two factors": edit_weights(lambda weights, name: weights.pop(name)),
    "is for a weight of": edit_weights(lambda weights, name: weights.update({name: torch.zeros(2, 5)})),
    "not finite": edit_weights(lambda weights, name: weights[name].fill_(torch.nan)),
    "has no weights": edit_weights(lambda weights, name: weights.clear()),
    "are damaged": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"cut"),
    "no adapter_model": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "only LoRA": lambda folder: IA3Config(base_model_name_or_path="base").save_pretrained(folder),
    "`pissa_niter_4`.*the base weights": edit_config(init_lora_weights="pissa_niter_4"),
    "layer_replication": edit_config(layer_replication=[[0, 2], [1, 2]]),
    "`a_later_start`": edit_config(init_lora_weights="a_later_start"),
    "`use_a_later_variant`": edit_config(use_a_later_variant=True),
    "`monteclora_config`": edit_config(monteclora_config={"num_samples": 8}),
    "names no base model": edit_config(base_model_name_or_path=None),
    "no folder.*--base-model": edit_config(base_model_name_or_path="/moved/away"),
}


def test_an_adapter_that_cannot_be_merged_is_refused(onevision, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to(onevision.folder)
    tune(onevision.load(), LoraConfig(r=2, target_modules=LINEAR), tmp_path / "adapter")
    for number, (message, spoil) in enumerate(ERRORS.items()):
        spoil(shutil.copytree(tmp_path / "adapter", tmp_path / str(number)))
        with pytest.raises(InputError, match=message):
            export(tmp_path / str(number), tmp_path / "exports/out")
        assert not list(tmp_path.glob("exports/*"))
