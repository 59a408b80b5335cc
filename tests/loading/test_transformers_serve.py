"""What `transformers serve` needs of a family."""

import pytest
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from ..helpers import user, video


@pytest.mark.parametrize("name", ["minicpm-v-4.5", "intern-s1-mini", "llava-onevision"])
def test_it_finds_the_family_and_may_ask_for_a_videos_audio(checkpoints, name):
    tiny, messages = checkpoints(name), [user(video(2), "So?")]
    assert tiny.model.config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    assert dict(MODEL_FOR_MULTIMODAL_LM_MAPPING.items())[type(tiny.model.config)] is type(tiny.model)
    with pytest.warns(UserWarning, match="does not hear"):
        inputs = tiny.inputs(messages, load_audio_from_video=True)
    assert inputs["input_ids"].equal(tiny.inputs(messages)["input_ids"])
