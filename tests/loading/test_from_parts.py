"""`from_parts` keeps both pretrained models intact."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, SiglipConfig, SiglipModel, TokenizersBackend

from polyvlm import ChatCollator, InputError, from_parts
from polyvlm.modeling.optimizations.registry import OPTIMIZATIONS

from ..helpers import assert_close, encode, image, reply, user
from ..tiny.base import byte_level_tokenizer, randomize, sizes
from ..tiny.minicpm_v import CHATML, CHATML_TOKENS


@pytest.fixture
def siglip(tmp_path):
    config = SiglipConfig(text_config=sizes(8, 8, 1, 1), vision_config=sizes(16, 24, 2, 2, image_size=32, patch_size=8))
    model = randomize(SiglipModel(config))
    model.save_pretrained(tmp_path / "vision")
    return model


def language_model(folder, model_type="llama", tied=True, chat_template=CHATML):
    backend = byte_level_tokenizer(CHATML_TOKENS)
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template)
    shape = sizes(32, 48, 2, 4, num_key_value_heads=2, vocab_size=len(tokenizer), tie_word_embeddings=tied)
    model = randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("model_type", "tied"), [("llama", True), ("qwen2", False), ("qwen3", True)])
def test_joined_model_keeps_its_parts_trains_and_reloads(siglip, tmp_path, model_type, tied):
    language = language_model(tmp_path / "language", model_type, tied)
    model, processor = from_parts(tmp_path / "vision", tmp_path / "language", query_num=5)

    assert all(module.optimizations == set(OPTIMIZATIONS) for module in model.modules())
    text = encode(processor, [user("Hello")])
    expected = language(text.input_ids).logits
    assert_close(model(**text).logits[..., : expected.shape[-1]], expected)
    inputs = encode(processor, [user(image(32, 32))])
    pixels = inputs.pixel_values.view(4, 4, 3, 8, 8).permute(2, 0, 3, 1, 4).reshape(1, 3, 32, 32)
    assert_close(model.get_image_features(**inputs).last_hidden_state, siglip.vision_model(pixels).last_hidden_state[0])
    assert inputs.mm_token_type_ids.sum() == 5

    batch = ChatCollator(processor)(
        [{"messages": [user(image(70, 50)), reply("Yes")]}, {"messages": [user("A"), reply("B")]}]
    )
    model(**batch).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

    model.save_pretrained(tmp_path / "out")
    processor.save_pretrained(tmp_path / "out")
    reloaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == tied
    again = encode(AutoProcessor.from_pretrained(tmp_path / "out"), [user(image(32, 32))])
    assert torch.equal(reloaded(**again).logits, model(**inputs).logits)
    assert str(tmp_path) not in (tmp_path / "out/config.json").read_text()


def test_a_shortened_tower_saved_alone_in_half_precision(siglip, tmp_path):
    language_model(tmp_path / "language")
    siglip.vision_model.save_pretrained(tmp_path / "tower")
    model, processor = from_parts(tmp_path / "tower", tmp_path / "language", dtype=torch.bfloat16, vision_layers=1)
    assert len(model.get_encoder("image").encoder["blocks"]) == model.config.vision_config.num_hidden_layers == 1
    assert model(**encode(processor, [user(image(32, 32))])).logits.dtype == torch.bfloat16
    assert_close(model.get_encoder("image").post_layernorm.bias, siglip.vision_model.post_layernorm.bias.bfloat16(), 0)


@pytest.mark.usefixtures("siglip")
def test_unsuitable_parts(tmp_path):
    vision, language = tmp_path / "vision", tmp_path / "language"
    language_model(language, chat_template=None)
    for parts, cause in [
        ((language, language), "SigLIP"),
        ((vision, vision), "llama"),
        ((vision, language), "template"),
    ]:
        with pytest.raises(InputError, match=cause):
            from_parts(*parts)
