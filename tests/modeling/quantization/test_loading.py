"""What a `BitsAndBytesConfig` quantizes, and which stored checkpoints load."""

import json
import shutil

import bitsandbytes as bnb
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from polyvlm import InputError
from polyvlm.modeling.quantization.plan import modules_to_quantize, quantizable

from ...helpers import GREEDY, assert_close, model_from_config, read_json, tensors_in
from .common import (
    SETTINGS,
    WITH_EXPERTS,
    both_widths,
    error,
    logits_of,
    quantized,
    quantized_layers,
    settings,
    variant,
)


def round_trip(weight, kind):
    if kind == "int8":
        return bnb.functional.int8_vectorwise_dequant(*bnb.functional.int8_vectorwise_quant(weight.half())[:2])
    packed = bnb.functional.quantize_4bit(weight, quant_type=kind, compress_statistics=kind == "nf4")
    return bnb.functional.dequantize_4bit(*packed)


@torch.no_grad()
def rounded(model, kind):
    """`model` in full precision, with each matrix of the decoder as bitsandbytes would keep it."""
    for name, module in quantizable(model.get_decoder()).items():
        for key, weight in module.named_parameters():
            if weight.ndim > 1 and ".compressor." not in name:
                matrices = weight.view(-1, weight.shape[-2] // (2 if key == "gate_up_proj" else 1), weight.shape[-1])
                matrices.copy_(torch.stack([round_trip(matrix, kind) for matrix in matrices]))
    return model


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_decoder_is_quantized_and_nothing_else(tiny, kind):
    model, report = quantized(tiny, kind, output_loading_info=True)
    assert not any(report.values())
    assert set(quantized_layers(model).values()) == set(quantized_layers(model.get_decoder()).values())
    assert all(weight.ndim < 3 for weight in model.get_decoder().parameters())
    batch, expected = tiny.inputs(tiny.conversations()[:3]), rounded(tiny.load(), kind)
    if kind == "int8":  # It rounds the activations too.
        assert error(logits_of(model, batch), logits_of(tiny.model, batch)) < 0.05
    else:
        assert_close(logits_of(model, batch), logits_of(expected, batch))
    assert_close(model.dequantize().state_dict(), expected.state_dict(), 1e-6)


@both_widths
@pytest.mark.slow
def test_the_encoders_can_be_quantized_too(tiny, kind, tmp_path):
    model = quantized(tiny, kind, skip=[], dtype=torch.bfloat16)
    assert {name for name in quantizable(model) if ".compressor." not in name} == {"lm_head"}
    batch = tiny.inputs(tiny.conversations())
    logits = logits_of(model, batch)
    model.save_pretrained(tmp_path)
    assert logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), batch).equal(logits)
    assert error(logits, logits_of(model.dequantize(torch.float32), batch)) < 0.05


@pytest.mark.parametrize(
    ("name", "entry", "left_out"),
    [
        ("llava-onevision", "vision_tower", "vision_tower"),
        ("llava-onevision", "vision_tower.vision_model.encoder", "vision_tower"),
        ("llava-onevision", "connector", "multi_modal_projector"),
        ("llava-onevision", r"layers\.0\.mlp", "layers.0.mlp"),
        ("minicpm-v-4.5", "out_proj", "out_proj"),
        ("intern-s1-moe", "experts", "experts"),
        ("intern-s1-moe", "layers.1.mlp.experts", "layers.1.mlp.experts"),
    ],
)
def test_a_skip_list_is_followed_and_never_exposes_the_head(checkpoints, name, entry, left_out, tmp_path):
    tiny, given = checkpoints(name), settings("nf4", llm_int8_skip_modules=[entry])
    model = tiny.load(quantization_config=given)
    assert set(quantizable(model)) == {"lm_head", *(name for name in quantizable(tiny.model) if left_out in name)}
    assert given.llm_int8_skip_modules == [entry]
    model.save_pretrained(tmp_path)
    batch = tiny.inputs(tiny.conversations()[:2])
    assert logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), batch).equal(logits_of(model, batch))


def test_errors_in_a_skip_list(onevision):
    with pytest.warns(UserWarning, match="'vison', which names no module"):
        quantized(onevision, "nf4", skip=["vison"])
    with pytest.raises(InputError, match="nothing to quantize"):
        quantized(onevision, "nf4", skip=["language", "vision", "connector"])


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_real_odd_widths(onevision, kind, tmp_path):
    wide = variant(
        onevision, tmp_path, vision_config={"intermediate_size": 4304}, text_config={"intermediate_size": 3420}
    )
    model, batch = quantized(wide, kind, skip=[], dtype=torch.bfloat16), wide.inputs(wide.conversations()[0])
    assert {4304, 3420} <= {layer.in_features for layer in quantized_layers(model).values()}
    assert error(logits_of(model, batch), logits_of(model.dequantize(torch.float32), batch)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "skip"),
    [("nf4", torch.bfloat16, None), ("int8", torch.float32, None), ("int8", torch.float16, ["layers.1.mlp.experts"])],
    ids=str,
)
def test_fp8_and_fp4_files_are_quantized_as_they_load(shared, tmp_path, kind, dtype, skip):
    source = shared / "goldens/deepseek-v4-vision/checkpoint-fp8"
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "full")
    options = {"quantization_config": settings(kind, llm_int8_skip_modules=skip), "dtype": dtype}
    model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, **options)
    assert not any(report.values())
    assert_close(model.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path / "full", **options).state_dict(), 0)

    model.save_pretrained(tmp_path / "small")
    assert "expert_dtype" not in read_json(tmp_path / "small/config.json")
    assert tensors_in(tmp_path / "small").keys() >= tensors_in(tmp_path / "full").keys()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "small").state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize(
    "path", ["Intern-S1/config.json", "DeepSeek-V4-Flash-Vision-Exp/config.reconstructed.json"], ids=["Intern", "V4"]
)
def test_nearly_all_of_the_real_models_with_experts_is_quantized(shared, path):
    def share(model):
        chosen = [model.get_submodule(name) for name in modules_to_quantize(model, None)]
        return sum(weight.numel() for module in chosen for weight in module.parameters()) / model.num_parameters()

    with torch.device("meta"):
        model = model_from_config(read_json(shared / "checkpoints" / path))
        assert share(model) > 0.95
        del model.get_decoder().layers[3:]  # Building all 35,000 layers takes a quarter of a minute.
        expected = share(model) * model.num_parameters()
        AutoHfQuantizer.from_config(settings("nf4"), pre_quantized=False).preprocess_model(model)
    assert sum(layer.weight.numel() for layer in quantized_layers(model).values()) == pytest.approx(expected)


@pytest.fixture
def stock_quantizers(monkeypatch):
    """A function that runs another with transformers' own quantizers."""

    def run(function):
        with monkeypatch.context() as patch:
            for name in ("bitsandbytes_4bit", "bitsandbytes_8bit"):
                patch.setitem(AUTO_QUANTIZER_MAPPING, name, AUTO_QUANTIZER_MAPPING[name].__bases__[-1])
            return function()

    return run


@pytest.mark.slow
@both_widths
def test_what_transformers_quantizers_saved_loads(tiny, kind, tmp_path, stock_quantizers):
    """They quantize towers and resampler and leave the experts fused, as polyvlm 0.1 did."""
    stored = stock_quantizers(lambda: quantized(tiny, kind))
    stored.save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert quantized_layers(model).keys() == quantized_layers(stored).keys()
    assert_close(model.state_dict(), stored.state_dict(), 0)


@both_widths
def test_the_authors_form_of_a_quantized_checkpoint(minicpm, kind, tmp_path):
    """A pickled file, and a skip list that transformers 4 matched in another way."""
    stored = quantized(minicpm, kind, skip=["kv_proj", "q_proj"])
    stored.save_pretrained(tmp_path)
    torch.save(tensors_in(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    config = read_json(tmp_path / "config.json")
    config["quantization_config"]["llm_int8_skip_modules"] = ["out_proj", "lm_head"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stored.state_dict(), 0)


@both_widths
@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("llava-onevision", transformers.LlavaOnevisionForConditionalGeneration),
        ("qwen2.5-omni-thinker", transformers.Qwen2_5OmniThinkerForConditionalGeneration),
    ],
)
def test_transformers_classes_and_ours_read_each_others(checkpoints, name, stock, kind, tmp_path):
    tiny = checkpoints(name)
    ids = tiny.inputs(tiny.conversations()[3]).input_ids
    theirs = stock.from_pretrained(tiny.folder, quantization_config=settings(kind))
    assert any("vis" in name for name in quantized_layers(theirs))  # As without polyvlm.
    for writer, reader in ((theirs, AutoModelForCausalLM), (quantized(tiny, kind), stock)):
        writer.save_pretrained(tmp_path)
        model, report = reader.from_pretrained(tmp_path, output_loading_info=True)
        assert not report["missing_keys"]
        assert len(quantized_layers(model)) == len(quantized_layers(writer))
        assert_close(model(input_ids=ids).logits, writer(input_ids=ids).logits)


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "experts.1.up_proj"])
@pytest.mark.parametrize(("kind", "state"), [("nf4", "weight.absmax"), ("nf4", "weight.quant"), ("int8", "SCB")])
def test_a_quantized_weight_without_its_scales_is_refused(checkpoints, kind, state, layer, tmp_path):
    quantized(checkpoints("intern-s1-moe"), kind).save_pretrained(tmp_path)
    kept = {name: value.clone() for name, value in tensors_in(tmp_path).items() if f"{layer}.{state}" not in name}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"without its scales|wrong shape|incomplete"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@both_widths
def test_a_quantized_checkpoint_takes_dtype_and_modalities(minicpm, kind, tmp_path):
    quantized(minicpm, kind, skip=[], dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert {weight.dtype for weight in model.parameters() if weight.is_floating_point()} == {torch.float32}
    text, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, modalities=(), output_loading_info=True
    )
    assert not any(report.values())
    inputs = minicpm.inputs(minicpm.conversations()[3])
    assert text.generate(**inputs, **GREEDY).equal(model.generate(**inputs, **GREEDY))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_backbone_alone(checkpoints, name):
    tiny = checkpoints(name)
    backbone = AutoModel.from_pretrained(tiny.folder, quantization_config=settings("nf4"))
    inputs = tiny.inputs(tiny.conversations()[0])
    assert backbone(**inputs).last_hidden_state.equal(quantized(tiny, "nf4").base_model(**inputs).last_hidden_state)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_go_to_transformers(onevision, method, tmp_path):
    shutil.copytree(onevision.folder, tmp_path, dirs_exist_ok=True)
    config = read_json(tmp_path / "config.json") | {"quantization_config": {"quant_method": method, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ImportError, match="pip install"):  # Their libraries are not among ours.
        AutoModelForCausalLM.from_pretrained(tmp_path)
