"""Precomputed features stand in for pixels, and an encoder that is not asked for is not there."""

import pytest
from transformers import AutoModelForCausalLM

from polyvlm import InputError
from polyvlm.modeling.core.backbone import MAIN_INPUTS

from ..helpers import GREEDY, assert_close, user, without


def precomputed(tiny, batch):
    features = {modality: getattr(tiny.model, f"get_{modality}_features")(**batch) for modality in tiny.modalities}
    return without(batch, *MAIN_INPUTS.values()) | {"mm_encoder_outputs": features}


@pytest.mark.parametrize("modalities", [None, ()], ids=["with encoders", "without"])
def test_features_equal_pixels(tiny, modalities):
    model, batch = tiny.load(modalities=modalities), tiny.inputs(tiny.conversations())
    inputs = precomputed(tiny, batch)
    # Beams first: repeating the features for them must not change the caller's copy.
    assert model.generate(**inputs, **GREEDY, num_beams=2).equal(tiny.model.generate(**batch, **GREEDY, num_beams=2))
    assert_close(model(**inputs).logits, tiny.model(**batch).logits)


def test_embeddings_equal_ids(tiny):
    batch = tiny.inputs(tiny.conversations())
    if tiny.spec.routes_by_ids:
        embeddings = tiny.model.base_model.embed(batch.input_ids)
        assert_close(tiny.model(**batch, inputs_embeds=embeddings).logits, tiny.model(**batch).logits)
        for run in (tiny.model, tiny.model.generate):
            with pytest.raises(InputError, match="embeddings are not enough"):
                run(**without(batch, "input_ids"), inputs_embeds=embeddings)
        return
    inputs = without(batch, "input_ids") | {"inputs_embeds": tiny.model.get_input_embeddings()(batch.input_ids)}
    assert_close(tiny.model(**inputs).logits, tiny.model(**batch).logits)
    assert tiny.model.generate(**inputs, **GREEDY).equal(tiny.model.generate(**batch, **GREEDY)[:, -5:])


def test_backbone_and_head_give_the_logits(tiny):
    batch = tiny.inputs(tiny.conversations())
    scale = getattr(tiny.model.config.get_text_config(), "logits_scaling", 1)
    hidden = tiny.model.base_model(**batch).last_hidden_state
    assert_close(tiny.model.get_output_embeddings()(hidden) / scale, tiny.model(**batch).logits)


def test_text_only_model_allocates_no_encoder(tiny, tmp_path):
    model, report = tiny.load(modalities=(), output_loading_info=True)
    assert not any(report.values())
    assert set(model.parameters()) == {*model.get_decoder().parameters(), model.lm_head.weight}
    text = tiny.inputs([user("Hello")])
    assert_close(model(**text).logits, tiny.model(**text).logits)
    with pytest.raises(InputError, match="loaded without its image encoder"):
        model(**tiny.inputs(tiny.conversations()[0]))

    # Saved, it must not come back with a random tower.
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters() == model.num_parameters()


def test_image_only_model(tiny):
    model = tiny.load(modalities=("image",))
    inputs = tiny.inputs(tiny.conversations()[0])
    assert_close(model(**inputs).logits, tiny.model(**inputs).logits)
    if "video" in tiny.modalities:
        with pytest.raises(InputError, match="loaded without its video encoder"):
            model(**tiny.inputs(tiny.conversations()[1]))


def test_errors(tiny):
    with pytest.raises(InputError, match="smell"):
        tiny.load(modalities=("smell",))
    batch = tiny.inputs(tiny.conversations())
    with pytest.raises(InputError, match="Pass one of them"):
        tiny.model(**precomputed(tiny, batch), pixel_values=batch.pixel_values)
