"""LLaVA-OneVision against transformers' own classes, and what is particular to it."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoProcessor

from polyvlm import ChatCollator, InputError, lora_config

from ..helpers import GREEDY, Checkpoint, assert_close, encode, image, reply, user, video, write_video
from ..properties.test_06_counts import ONCE_FAILED
from ..tiny import TINY_MODELS


def stock(checkpoint):
    model = transformers.LlavaOnevisionForConditionalGeneration.from_pretrained(checkpoint.folder, dtype=torch.float32)
    processor = transformers.LlavaOnevisionProcessor.from_pretrained(checkpoint.folder, padding_side="left")
    assert type(processor).__module__.startswith("transformers.")
    return model, processor


def gradients(model):
    named = {name.replace("image_newline.weight", "image_newline"): p for name, p in model.named_parameters()}
    found = {name: parameter.grad for name, parameter in named.items() if parameter.grad is not None}
    model.zero_grad()
    return found


VARIANTS = {
    "odd grid": {},
    "even grid": {"tile": 32, "patch": 8},
    "earlier layer": {"vision_feature_layer": -2},
    "two layers": {"vision_feature_layer": [0, -1], "multimodal_projector_bias": False},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_equal_the_stock_class(variant, tmp_path):
    ours = Checkpoint.build(TINY_MODELS["llava-onevision"], tmp_path, **VARIANTS[variant])
    stock_model, stock_processor = stock(ours)
    sizes = [*ONCE_FAILED, (44, 44), (45, 44), (7, 5), (600, 9), (264, 264), (131, 89)]
    contents = [[image(*size)] for pair in sizes for size in (pair, pair[::-1])]
    contents += [[image(90, 60), image(20, 70), image(44, 44)], [video(1)], [video(5)], [video(2), image(100, 60)]]
    for content in contents:
        messages = [user(*content, "What is it?"), reply("A thing.")]
        batch = ChatCollator(ours.processor, match_inference=False)([{"messages": messages}])
        stock_batch = encode(stock_processor, messages, add_generation_prompt=False)
        assert batch.input_ids.equal(stock_batch.input_ids)
        actual, expected = ours.model(**batch), stock_model(**stock_batch, labels=batch["labels"])
        assert_close(actual.logits, expected.logits)
        actual.loss.backward()
        expected.loss.backward()
        assert_close(gradients(ours.model), gradients(stock_model), 1e-5)


def test_token_counts_at_the_released_sizes(tmp_path):
    ours = Checkpoint.build(TINY_MODELS["llava-onevision"], tmp_path, tile=384)
    stock_processor = stock(ours)[1]
    assert ours.inputs([user(image(384, 384))]).mm_token_type_ids.count_nonzero() == 1485
    for size in [size for pair in ONCE_FAILED for size in (pair, pair[::-1])]:
        inputs = ours.inputs([user(image(*size))])
        assert inputs.input_ids.equal(encode(stock_processor, [user(image(*size))]).input_ids)
        with torch.no_grad():
            [features] = ours.model.get_image_features(**inputs).pooler_output
        assert len(features) == inputs.mm_token_type_ids.count_nonzero()


def test_video_follows_the_image_settings_without_a_file_of_its_own(shared, tmp_path):
    golden = shared / "goldens/llava-onevision/checkpoint"
    for file in golden.iterdir():
        if file.name != "video_preprocessor_config.json":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    with_file, without_file = (encode(AutoProcessor.from_pretrained(f), [user(video(2))]) for f in (golden, tmp_path))
    assert without_file.pixel_values_videos.equal(with_file.pixel_values_videos)


def test_takes_the_output_of_the_stock_processor(onevision):
    stock_model, stock_processor = stock(onevision)
    chats = [*onevision.conversations()[:4], [user(image(30, 40), image(80, 20), video(3))]]
    batch = encode(stock_processor, chats, processor_kwargs={"padding": True})
    real = batch.attention_mask == 1
    assert_close(onevision.model(**batch).logits[real], stock_model(**batch).logits[real])
    assert onevision.model.generate(**batch, **GREEDY).equal(stock_model.generate(**batch, **GREEDY))

    # From a flat list, the stock processor tiles every picture.
    flat = stock_processor(text="<image><image>Hi", images=[image(90, 50)["image"]] * 2, return_tensors="pt")
    assert_close(onevision.model(**flat).logits, stock_model(**flat).logits)


def test_stock_processor_cannot_hand_an_image_to_another_sequence(onevision):
    pictures = [[image(50, 50, seed)["image"]] for seed in range(2)]
    batch = stock(onevision)[1](text=["<image><image>", "Hi"], images=pictures, padding=True, return_tensors="pt")
    with pytest.raises(InputError, match="sequence 0"):
        onevision.model(**batch)


@pytest.mark.parametrize("official_names", [True, False])
def test_auto_model_gives_the_backbone(onevision, official_names, tmp_path):
    stock(onevision)[0].save_pretrained(tmp_path, save_original_format=official_names)
    backbone, report = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert backbone.get_output_embeddings() is None
    batch = onevision.inputs(onevision.conversations())
    assert_close(backbone(**batch).last_hidden_state, onevision.model.base_model(**batch).last_hidden_state)


def test_head_is_tied_when_only_the_text_config_says_so(onevision):
    assert onevision.model.lm_head.weight is onevision.model.get_input_embeddings().weight


def test_a_video_file_stays_within_its_budget(onevision, tmp_path):
    def frames(clip, **options):
        return onevision.inputs([user({"type": "video", "path": clip})], **options).video_num_frames.item()

    clip = write_video(tmp_path / "clip.mp4", 100, fps=10)
    assert frames(clip) == 32
    assert frames(clip, num_frames=5) == 5
    assert frames(clip, processor_kwargs={"videos_kwargs": {"fps": 2}}) == 20
    assert frames(clip, do_sample_frames=False) == 100
    assert frames(write_video(tmp_path / "short.mp4", 7, fps=10)) == 7
    assert frames(video(40)["video"]) == 40


def test_blocks_that_give_no_features_get_no_adapter(onevision):
    targets = lora_config(onevision.load(vision_feature_layer=-2), parts="vision").target_modules
    assert {name.split(".")[4] for name in targets} == {"0"}


def test_settings_that_would_be_ignored_are_refused(onevision):
    with pytest.raises(InputError, match="cannot change per call"):
        onevision.model(**onevision.inputs([user(image(50, 50))]), vision_feature_layer=-2)
    with pytest.raises(ValueError, match="Only a SigLIP tower"):
        onevision.load(vision_feature_select_strategy="default")


def test_an_only_image_can_be_taken_untiled(onevision):
    part = image(200, 90)
    one_of_two = onevision.model.get_image_features(**onevision.inputs([user(part, image(9, 9))])).pooler_output[0]
    on_part = onevision.inputs([user(part | {"do_image_splitting": False})])
    for inputs in (on_part, onevision.inputs([user(part)], do_image_splitting=False)):
        assert_close(onevision.model.get_image_features(**inputs).pooler_output[0], one_of_two)
