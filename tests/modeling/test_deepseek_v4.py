"""What DeepSeek-V4's model has beyond the ten properties."""

import copy
import json
import pickle
import re
import shutil
from collections import Counter

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor, DynamicCache, FineGrainedFP8Config
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from polyvlm import ChatCollator, InputError, lora_config
from polyvlm.modeling.deepseek_v4 import decoder as deepseek_v4_decoder

from ..helpers import (
    GREEDY,
    Checkpoint,
    assert_close,
    encode,
    image,
    model_from_config,
    official_shapes,
    pattern,
    read_json,
    reply,
    tensors_in,
    user,
    without,
)
from ..tiny.deepseek_v4 import IMAGE

REAL = "checkpoints/DeepSeek-V4-Flash-Vision-Exp"
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def tiny(checkpoints):
    return checkpoints("deepseek-v4-vision")


@pytest.fixture
def golden(shared, monkeypatch):
    """A function from a model to its largest error on a case with an image, and that checkpoint's own model."""
    monkeypatch.chdir(shared / "goldens/deepseek-v4-vision")
    [case] = [case for case in read_json("cases.json") if case["name"] == "image_first"]
    inputs = encode(AutoProcessor.from_pretrained("checkpoint"), case["messages"])
    expected = load_file("expected.safetensors")["image_first.logits"]
    model = AutoModelForCausalLM.from_pretrained("checkpoint", dtype=torch.float32)
    return model, lambda: (model(**inputs).logits[0, -8:] - expected).abs().max()


@pytest.mark.parametrize("kind", ["hash_moe", "moe"])
def test_the_golden_needs_bias_vl_in_each_kind_of_layer(golden, kind):
    model, error = golden
    assert error() < 1e-4
    for layer, own_kind in zip(model.get_decoder().layers, model.config.mlp_layer_types, strict=True):
        if own_kind == kind:
            layer.mlp.gate.bias_vl.copy_(layer.mlp.gate.e_score_correction_bias)
    assert error() > 0.1


def test_the_golden_needs_spans_that_see_themselves(golden, monkeypatch):
    _, error = golden
    assert error() < 1e-4
    stock = deepseek_v4_decoder.create_sliding_window_causal_mask
    monkeypatch.setattr(deepseek_v4_decoder, stock.__name__, lambda block_sequence_ids, **arguments: stock(**arguments))
    assert error() > 0.1


@torch.no_grad()
def test_a_span_sees_all_of_itself_and_no_other(tiny):
    inputs = tiny.inputs([user("Hi", image(90, 60), image(60, 90), "And some text after it")])
    slots = inputs.input_ids[0] - tiny.model.config.vocab_size
    places = torch.arange(len(slots))
    distance = places[:, None] - places
    expected = (distance >= 0) & (distance < tiny.model.config.sliding_window)
    for start, end in zip((slots == 0).nonzero(), (slots == 4).nonzero(), strict=True):
        assert slots[start - 1] == 1  # A leading pad, which is outside the span.
        expected[start : end + 1, start : end + 1] = True
    for weights in tiny.load(attn_implementation="eager")(**inputs, output_attentions=True).attentions:
        assert (weights[0, :, :, : len(slots)].sum(0) > 0).equal(expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_text_gives_the_logits_of_transformers_class(tiny, attention):
    stock = transformers.DeepseekV4ForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32)
    model = tiny.load(attn_implementation=attention)
    batch = tiny.inputs([[user("Long enough for the coarse compressor. " * 8)], [user("Short")]])
    text, real = {name: batch[name] for name in ("input_ids", "attention_mask")}, batch.attention_mask == 1
    ours, theirs = (m(**text, output_router_logits=True) for m in (model, stock))
    assert_close(ours.logits[real], theirs.logits[real])
    assert_close(ours.aux_loss, theirs.aux_loss)
    assert model.generate(**batch, **GREEDY).equal(stock.generate(**text, **GREEDY))


@pytest.mark.parametrize("resend", [True, False], ids=["whole prompt", "new part"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_an_image_in_a_later_turn(tiny, static, resend):
    first = [user(image(90, 60), "What?")]
    opening, whole = tiny.inputs(first), tiny.inputs([*first, reply("That."), user(image(40, 90, 1), "And this?")])
    config, known = tiny.model.config, opening.input_ids.shape[1]
    cache = transformers.StaticCache(config, 200) if static else DynamicCache(config=config)
    tiny.model(**opening, cache=cache)
    if resend:
        continued = tiny.model.generate(**whole, cache=cache, **GREEDY, **WITH_LOGITS)
        assert_close(continued.logits, tiny.model.generate(**whole, **GREEDY, **WITH_LOGITS).logits)
    else:
        features = {"image": tiny.model.get_image_features(**whole).pooler_output[1:]}
        logits = tiny.model(whole.input_ids[:, known:], cache=cache, mm_encoder_outputs=features).logits
        assert_close(logits, tiny.model(**whole).logits[:, known:])


def test_prompt_lookup_may_draft_an_images_ids(tiny):
    inputs = tiny.inputs([user("ab", image(90, 60), "Say ab")])
    ending = tiny.processor.tokenizer("ab\n\n").input_ids
    inputs["input_ids"][0, -len(ending) :] = torch.tensor(ending)
    drafted = tiny.model.generate(**inputs, do_sample=False, max_new_tokens=9, prompt_lookup_num_tokens=6)
    assert drafted.equal(tiny.model.generate(**inputs, do_sample=False, max_new_tokens=9))


@pytest.mark.parametrize("penalty", ["repetition_penalty", "encoder_repetition_penalty"])
def test_penalties_pass_over_an_images_ids(tiny, penalty):
    inputs = tiny.inputs(tiny.conversations()[0])
    output = tiny.model.generate(**inputs, **GREEDY, **WITH_LOGITS, output_scores=True, **{penalty: 2.0})
    changed = (output.scores[0] != output.logits[0]) & output.scores[0].isfinite()
    marker = tiny.processor.tokenizer.convert_tokens_to_ids(IMAGE)
    text = inputs.input_ids[inputs.mm_token_type_ids == 0].tolist()
    assert set(changed[0].nonzero().flatten().tolist()) == {*text, marker}
    assert output.sequences[:, :-5].equal(inputs.input_ids)


def test_positions_that_count_padding_do_no_harm(tiny):
    batch = tiny.inputs(tiny.conversations())
    positions = torch.arange(batch.input_ids.shape[1])[None]
    assert_close(tiny.model(**batch, position_ids=positions).logits, tiny.model(**batch).logits)


def test_what_the_decoder_cannot_do_is_refused(tiny):
    inputs = tiny.inputs(tiny.conversations()[0])
    per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    with pytest.raises(InputError, match="sequence 0: an image's block was laid out for another place"):
        tiny.model(**{**inputs, **{name: inputs[name][:, 1:] for name in per_token}})
    length = inputs.input_ids.shape[1]
    with pytest.raises(InputError, match="builds its own attention masks"):
        tiny.model(**{**inputs, "attention_mask": torch.zeros(1, 1, length, length)})
    with pytest.raises(InputError, match="does not fit this model"):
        tiny.model(**without(inputs, "image_lead_pads"))
    for attention in ("flash_attention_2", "flex_attention"):
        with pytest.raises(InputError, match="needs attention sinks"):
            tiny.load(attn_implementation=attention)


def test_an_image_in_a_reply_gets_no_labels(tiny):
    messages = [user("Draw"), {"role": "assistant", "content": [image(50, 50), {"type": "text", "text": "There"}]}]
    batch = ChatCollator(tiny.processor)([{"messages": messages}])
    assert tiny.processor.decode(batch["labels"][batch["labels"] != -100]) == "\n\nThere" + tiny.spec.end_token
    assert batch["labels"].max() < tiny.model.config.vocab_size <= batch["input_ids"].max()


def test_labels_copied_from_the_ids_leave_images_out(tiny):
    inputs = tiny.inputs(tiny.conversations()[0])
    labels = inputs.input_ids.masked_fill(inputs.mm_token_type_ids > 0, -100)
    assert tiny.model(**inputs, labels=inputs.input_ids).loss == tiny.model(**inputs, labels=labels).loss


def test_lora_leaves_out_the_grouped_projection_and_the_compressor(tiny):
    targets = {re.sub(r".*layers\.\d+\.", "", name) for name in lora_config(tiny.model).target_modules}
    assert targets == {
        *(f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv", "o_b")),
        *(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    }


def test_an_adapter_from_transformers_class_loads(tiny, tmp_path):
    stock = transformers.DeepseekV4ForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32)
    stock = get_peft_model(stock, LoraConfig(target_modules=["q_a_proj", "o_b_proj"], init_lora_weights=False))
    stock.save_pretrained(tmp_path)
    ids = tiny.inputs([user("Hello")]).input_ids
    for model in (PeftModel.from_pretrained(tiny.load(), tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_close(model(ids).logits, stock(ids).logits)


def test_the_backbone_loads_alone(tiny):
    backbone, report = AutoModel.from_pretrained(tiny.folder, output_loading_info=True)
    assert not any(report.values())
    inputs = tiny.inputs(tiny.conversations())
    assert_close(backbone(**inputs).last_hidden_state, tiny.model.base_model(**inputs).last_hidden_state)


@pytest.mark.parametrize("keys", [{}, {"vision_n_layers": 0}], ids=str)
def test_a_text_only_checkpoint_is_left_to_transformers(tiny, tmp_path, keys):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("processor_*", "chat_*"))
    text = {key: value for key, value in read_json(tmp_path / "config.json").items() if "vision" not in key} | keys
    (tmp_path / "config.json").write_text(json.dumps(text))
    settings = read_json(tmp_path / "tokenizer_config.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(without(settings, "processor_class")))

    config = AutoConfig.from_pretrained(tmp_path)
    assert type(config) is type(AutoConfig.for_model(**text)) is transformers.DeepseekV4Config
    assert config.to_dict() == transformers.DeepseekV4Config.from_pretrained(tmp_path, name_or_path=tmp_path).to_dict()
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path)) is transformers.DeepseekV4ForCausalLM
    assert type(AutoModel.from_pretrained(tmp_path)) is transformers.DeepseekV4Model
    assert type(AutoProcessor.from_pretrained(tmp_path)) is transformers.TokenizersBackend


def test_a_config_made_in_code_has_the_official_keys(tiny):
    official = read_json(tiny.folder / "config.json")
    config = pickle.loads(pickle.dumps(copy.deepcopy(AutoConfig.for_model(**copy.deepcopy(official)))))
    saved = config.to_diff_dict()
    assert {key: saved[key] for key in official} == official | {"compress_ratios": official["compress_ratios"][:3]}
    assert not saved.keys() & {"layer_types", "mlp_layer_types", "rope_parameters", "compress_rates"}


def test_the_fp8_checkpoint_is_saved_dequantized(shared, tmp_path):
    source = shared / "goldens/deepseek-v4-vision/checkpoint-fp8"
    model = AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == {name for name in tensors_in(source) if not re.match(r"mtp|.*\.scale", name)}
    assert read_json(tmp_path / "config.json") == without(
        read_json(source / "config.json"), "quantization_config", "expert_dtype"
    )
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict(), 0)


def test_kept_in_fp8_it_loads_whole_and_is_saved_as_it_was(shared, tmp_path, monkeypatch):
    """Loading and saving need no GPU. Only the check for one is left out."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    source = shared / "goldens/deepseek-v4-vision/checkpoint-fp8"
    model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
    assert not any(report.values())
    model.save_pretrained(tmp_path)
    saved, stored = (
        {name: (value.dtype, value.view(torch.uint8).tolist()) for name, value in tensors_in(folder).items()}
        for folder in (tmp_path, source)
    )
    assert saved == {name: value for name, value in stored.items() if not name.startswith("mtp.")}
    assert read_json(tmp_path / "config.json")["expert_dtype"] == "fp4"


def real_tensors(shared):
    """(pattern, dtype, shape) and count for each line of the list, without the draft stages."""
    lines = [line.split() for line in (shared / REAL / "tensors.txt").read_text().splitlines() if line[0] != "#"]
    listed = Counter()
    for name, dtype, shape, count, *_ in lines:
        listed[pattern(name), dtype, tuple(json.loads(shape))] += 0 if name.startswith("mtp.") else int(count)
    return +listed


def test_the_real_config_gives_the_real_tensors(shared):
    expected = Counter()
    for (name, dtype, shape), count in real_tensors(shared).items():
        if not name.endswith(".scale"):
            expected[name, (shape[0], 2 * shape[1]) if dtype == "I8" else shape] += count
    assert official_shapes(read_json(shared / REAL / "config.reconstructed.json")) == expected


@pytest.mark.slow
def test_where_fp8_is_kept_each_tensor_has_its_real_form(shared):
    """What the quantizer does on a GPU. The tower and the aligner have no scales, and must stay as they are."""
    with torch.device("meta"):
        model = model_from_config(read_json(shared / REAL / "config.reconstructed.json"))
        settings = FineGrainedFP8Config.from_dict(model.config.quantization_config)
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.preprocess_model(model)
    parts = {name.split(".")[1] for name, module in model.named_modules() if isinstance(module, FP8Linear)}
    assert parts == {"language_model"}

    conversions = get_model_conversion_mapping(model, hf_quantizer=quantizer, add_legacy=False)
    # Loading keeps the rules that it used. The one for another model's scales would not be among them.
    model._weight_conversions = [rule for rule in conversions if "qscale" not in rule.source_patterns[0]]
    dtypes = {"bfloat16": "BF16", "float32": "F32", "int64": "I64", "int8": "I8"}
    dtypes |= {"float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
    plan = model._get_dtype_plan(torch.bfloat16)
    state = {k: v.float() if any(kept in k for kept in plan) else v for k, v in model.state_dict().items()}
    assert real_tensors(shared) == Counter(
        (pattern(name), dtypes[str(value.dtype).removeprefix("torch.")], tuple(value.shape))
        for name, value in revert_weight_conversion(model, state).items()
    )


def test_a_decoder_without_compressed_layers(tiny, tmp_path):
    plain = Checkpoint.build(tiny.spec, tmp_path, compress_ratios=[0, 0, 0])
    batch = plain.inputs(plain.conversations()[:2])
    expected = plain.model.generate(**batch, **GREEDY, **WITH_LOGITS, use_cache=False).logits
    for mode in ({}, {"cache_implementation": "static"}):
        assert_close(plain.model.generate(**batch, **GREEDY, **WITH_LOGITS, **mode).logits, expected)
