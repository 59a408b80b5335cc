"""What users of transformers' classes expect of any model, beyond what its common tests check."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from polyvlm import InputError

from ..helpers import GREEDY, assert_close, image, user, video, without
from ..tiny.qwen2_5_omni import audio_part

PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")
FIRST_LOGITS = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def media_of(tiny, modality):
    part = {"image": image(90, 60), "video": video(2), "audio": audio_part(0.3)}[modality]
    return without(tiny.inputs([user(part)]), *PER_TOKEN)


@pytest.mark.parametrize("stored_pad", [False, True])
def test_another_stop_token_hides_nothing_of_the_prompt(tiny, stored_pad):
    """Earlier releases saved the end of a turn as the pad token."""
    model = tiny.load()
    end = tiny.processor.tokenizer.convert_tokens_to_ids(tiny.spec.end_token)
    assert model.generation_config.pad_token_id != end
    model.generation_config.pad_token_id = end if stored_pad else None
    ids = torch.tensor([[20, 21, end, 22, end, 23]])
    logits = model.generate(ids, eos_token_id=7, **FIRST_LOGITS).logits[0]
    assert_close(logits, model(ids).logits[:, -1])


def test_padding_before_a_prompt_without_a_mask_is_still_hidden(onevision):
    end, model = onevision.processor.tokenizer.eos_token_id, onevision.model
    padded = model.generate(torch.tensor([[end, end, 20, end, 21]]), eos_token_id=7, pad_token_id=end, **FIRST_LOGITS)
    assert_close(padded.logits[0], model(torch.tensor([[20, end, 21]])).logits[:, -1])


def test_padding_is_never_a_span(checkpoints):
    """This version pads with its placeholder, and TRL derives the token types from the ids."""
    tiny = checkpoints("minicpm-v-2.0")
    batch = tiny.inputs([[user(image(40, 40), question)] for question in ("Why?", "What is this, then?")])
    derived = {**batch, "mm_token_type_ids": (batch.input_ids == tiny.model.config.image_token_id).long()}
    assert derived["mm_token_type_ids"].sum() > batch.mm_token_type_ids.sum()
    assert_close(tiny.model(**derived).logits, tiny.model(**batch).logits, 0)
    assert tiny.model.generate(**derived, **GREEDY).equal(tiny.model.generate(**batch, **GREEDY))


def test_features_exist_for_the_models_modalities_only(tiny):
    for model in (tiny.model, tiny.model.base_model):
        found = {kind for kind in ("image", "video", "audio") if hasattr(model, f"get_{kind}_features")}
        assert found == set(tiny.modalities)


@pytest.mark.slow
def test_features_come_with_the_layer_outputs_that_were_asked_for(tiny):
    model = tiny.load(attn_implementation="eager")
    for modality in tiny.modalities:
        encode, inputs = getattr(model, f"get_{modality}_features"), media_of(tiny, modality)
        plain, full = encode(**inputs), encode(**inputs, output_hidden_states=True, output_attentions=True)
        assert plain.hidden_states is plain.attentions is None
        assert_close(full.pooler_output, plain.pooler_output, 1e-5)
        assert len(full.hidden_states) - 1 == len(full.attentions) == len(model.get_encoder(modality).used_blocks())
        # Each token's weights add up to one, and the rest is padding.
        assert round(float(full.attentions[0][:, 0].sum())) == full.hidden_states[0].shape[:-1].numel()
        *others, last = encode(**inputs, output_hidden_states=[-1]).hidden_states
        assert set(others) == {None}
        assert_close(last, full.hidden_states[-1])
        assert_close(encode(**inputs, return_dict=False), (plain.last_hidden_state, plain.pooler_output))


def test_the_towers_layer_outputs_equal_transformers(onevision):
    flags, inputs = {"output_hidden_states": True, "output_attentions": True}, onevision.inputs([user(image(90, 60))])
    stock = transformers.LlavaOnevisionForConditionalGeneration.from_pretrained(
        onevision.folder, attn_implementation="eager"
    )
    expected = stock.get_image_features(inputs.pixel_values[None], inputs.image_sizes, **flags)
    actual = onevision.load(attn_implementation="eager")(**inputs, **flags).image_outputs
    assert_close((actual.hidden_states, actual.attentions), (expected.hidden_states, expected.attentions))


@pytest.mark.slow
def test_a_config_that_asks_for_tuples_changes_no_logits(tiny):
    inputs = tiny.inputs(tiny.conversations()[0])
    assert_close(tiny.load(return_dict=False)(**inputs)[0], tiny.model(**inputs).logits)


def text_inputs(with_mask):
    inputs = {"input_ids": torch.arange(10, 30).view(2, 10), "use_cache": False}
    return inputs | {"attention_mask": (torch.arange(10) >= torch.tensor([[0], [3]])).long()} if with_mask else inputs


def exported(model, inputs):
    return torch.export.export(model, (), inputs).module()


def compiled(model, inputs):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize(("trace", "with_mask"), [(exported, True), (compiled, False)])
@pytest.mark.parametrize("name", ["smolvlm", "minicpm-v-2.0", "intern-s1-mini", "qwen2.5-omni", "deepseek-v4-vision"])
def test_a_pass_over_text_is_one_graph_that_still_refuses_placeholders(checkpoints, name, trace, with_mask):
    tiny, inputs = checkpoints(name), text_inputs(with_mask) | {"labels": torch.arange(30, 50).view(2, 10)}
    traced = trace(tiny.load(), inputs)
    assert_close(traced(**inputs)[:2], tiny.model(**inputs)[:2])
    prompt = tiny.inputs([user(image(20, 20))])
    start = int(prompt.mm_token_type_ids[0].argmax())
    inputs["input_ids"][0, 4:6] = prompt.input_ids[0, start - 1 : start + 1]
    with pytest.raises(RuntimeError, match="placeholders but no media"):
        traced(**inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava-onevision", "qwen2.5-omni"])
def test_a_compiled_pass_keeps_packed_examples_apart_or_refuses(checkpoints, name):
    model = checkpoints(name).load()
    inputs = {"input_ids": torch.arange(10, 20)[None], "position_ids": torch.arange(5).repeat(2)[None]}
    traced = compiled(model, inputs)
    assert_close(traced(**inputs, use_cache=False).logits[:, 5:], model(inputs["input_ids"][:, 5:]).logits)
    with pytest.raises(RuntimeError, match="packed sequences need"):
        traced(**inputs, use_cache=True)


@pytest.mark.slow
def test_a_pass_over_text_runs_on_the_meta_device(tiny):
    """The experts' grouped kernel takes only bfloat16 there."""
    model = tiny.load(dtype=torch.bfloat16).to("meta")
    ids = torch.zeros(2, 8, dtype=torch.long, device="meta")
    output = model(input_ids=ids, labels=ids)
    assert (output.logits.shape, output.loss.shape) == ((2, 8, model.config.vocab_size), ())


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_custom_decoding_loop_gives_the_tokens_of_generate(tiny, use_cache):
    model, inputs = tiny.model, tiny.inputs(tiny.conversations()[:2])
    expected = model.generate(**inputs, max_new_tokens=3, do_sample=False, eos_token_id=None)
    ids, kwargs = inputs.input_ids, without(inputs, "input_ids") | {"use_cache": use_cache}
    kwargs["cache"] = DynamicCache(config=model.config) if use_cache else None
    for step in range(3):
        length = 1 if step and use_cache else None
        prepared = model.prepare_inputs_for_generation(
            ids, is_first_iteration=step == 0, next_sequence_length=length, **kwargs
        )
        ids = torch.cat([ids, model(**prepared).logits[:, -1:].argmax(-1)], dim=1)
        kwargs["attention_mask"] = torch.nn.functional.pad(kwargs["attention_mask"], (0, 1), value=1)
    assert ids.equal(expected)


def test_a_custom_decoding_loop_cannot_lose_the_media(onevision):
    ids = onevision.inputs(onevision.conversations()[0]).input_ids
    with pytest.raises(InputError, match="placeholders but no image"):
        onevision.model(**onevision.model.prepare_inputs_for_generation(ids, is_first_iteration=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "llava-onevision", "minicpm-v-4.5", "intern-s1-moe", "qwen2.5-omni"])
def test_continuous_batching_of_text_gives_the_tokens_of_generate(checkpoints, name):
    model, prompts = checkpoints(name).load(), [list(range(10, 20)), list(range(30, 34))]
    settings = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=7)
    small = ContinuousBatchingConfig(num_blocks=8, page_size=32, max_batch_tokens=64)
    replies = model.generate_batch(
        prompts, generation_config=settings, continuous_batching_config=small, progress_bar=False
    )
    expected = [model.generate(torch.tensor([ids]), settings)[0, len(ids) :].tolist() for ids in prompts]
    assert [reply.generated_tokens for reply in replies.values()] == expected


@pytest.mark.slow
def test_the_top_level_of_the_config_sets_the_defaults_of_a_call(tiny):
    model, inputs = tiny.load(), tiny.inputs(tiny.conversations()[0])
    model.config.use_cache, model.config.output_hidden_states = False, True
    output = model(**inputs)
    assert output.cache is None
    assert output.hidden_states
    assert output.image_outputs.hidden_states
    assert model(**inputs, use_cache=True).cache is not None


@pytest.mark.slow
def test_the_encoders_and_the_decoder_can_be_replaced(tiny):
    model, inputs = tiny.load(), tiny.inputs(tiny.conversations()[0])
    for modality in tiny.modalities:
        model.set_encoder(encoder := copy.deepcopy(model.get_encoder(modality)), modality=modality)
        assert model.get_encoder(modality) is encoder
    model.set_decoder(decoder := copy.deepcopy(model.get_decoder()))
    assert model.get_decoder() is decoder
    assert model.state_dict().keys() == tiny.model.state_dict().keys()
    assert_close(model(**inputs).logits, tiny.model(**inputs).logits)


@pytest.mark.slow
def test_a_model_survives_pickling_with_its_class(tiny):
    twin, inputs = pickle.loads(pickle.dumps(tiny.load())), tiny.inputs(tiny.conversations()[0])
    assert type(twin) is type(tiny.model)
    assert_close(twin(**inputs).logits, tiny.model(**inputs).logits)
