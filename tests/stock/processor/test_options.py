"""The options of a call and of a task."""

import pytest
from transformers import AutoProcessor
from transformers.video_utils import load_video as stock_load_video

from polyvlm import ChatCollator, InputError
from polyvlm.processors.core.task import Task
from polyvlm.processors.stock.processor import StockProcessor

from ...helpers import encode, user, write_video
from .common import QUESTION, asked, assert_same, named, tone


@pytest.mark.parametrize(
    ("name", "options"),
    named(
        ("qwen3_vl", {"images_kwargs": {"size": {"shortest_edge": 64, "longest_edge": 256}}}),
        ("qwen3_vl", {"max_pixels": 256}),
        ("gemma4-channel", {"max_soft_tokens": 140}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("internvl", {"crop_to_patches": False}),
        ("internvl", {"max_patches": 2}),
        ("minicpmv4_6", {"max_slice_nums": 1}),
        ("minicpmv4_6", {"use_image_id": False}),
        ("lfm2_vl", {"do_image_splitting": False}),
        ("mistral3", {"size": {"longest_edge": 16}}),
    ),
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_an_option_acts_as_in_transformers_and_holds_there_once_saved(pair, tmp_path, name, options):
    stock, ours = pair(name)
    expected, default = stock.inputs(QUESTION, options), stock.inputs(QUESTION)
    assert expected["input_ids"].shape != default["input_ids"].shape
    assert_same(encode(ours, QUESTION, processor_kwargs=options), expected)
    tuned = ours.with_task(Task(prompt="What?", processor_kwargs=options))
    tuned.save_pretrained(tmp_path)
    assert_same(encode(AutoProcessor.from_pretrained(tmp_path), QUESTION), expected)
    loaded = StockProcessor.from_pretrained(tmp_path)
    assert loaded.task == tuned.task
    assert_same(encode(loaded, QUESTION), expected)
    for unchanged in (loaded.with_task(Task()), ours, stock.processor):
        assert_same(encode(unchanged, QUESTION), default)


@pytest.mark.parametrize(
    ("name", "options"),
    named(("qwen3_vl", {"num_frames": 2}), ("gemma4-channel", {"fps": 1}), ("internvl", {"fps": 2})),
)
def test_the_sampling_of_a_task_holds_in_transformers(pair, tmp_path, name, options):
    tuned = pair(name)[1].with_task(Task(processor_kwargs=options))
    tuned.save_pretrained(tmp_path)
    path = write_video(tmp_path / "clip.mp4", 30, 10)
    frames, metadata = stock_load_video(path, backend="pyav")
    chat = [user({"type": "video", "video": frames})]
    plain = encode(AutoProcessor.from_pretrained(tmp_path), chat, processor_kwargs={"video_metadata": [metadata]})
    assert_same(encode(tuned, [user({"type": "video", "path": path})]), plain)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    named(
        ("qwen3_vl", {"max_slice_nums": 2}, "`max_slice_nums` is neither an option"),
        ("qwen3_vl", {"merge_size": 1}, "`merge_size` is neither an option"),
        ("qwen3_vl", {"videos_kwargs": {"max_pixels": 256}}, "`max_pixels` is unknown here"),
        ("qwen3_vl", {"max_pixels": "many"}, "max_pixels"),
        ("qwen3_vl", {"size": {"longest_edge": 256}}, "shortest_edge"),
        ("qwen3_vl", {"enable_thinking": True}, "`enable_thinking` is neither an option"),
        ("gemma4-channel", {"max_soft_tokens": 100}, "must be one of"),
        ("gemma4-channel", {"size": {"longest_edge": 16}}, "`size` is neither an option"),
        ("glm4v", {"max_pixels": 256}, "`max_pixels` is neither an option"),
        ("gemma3", {"size": {"height": 32, "width": 32}}, "`size` is neither an option"),
        ("internvl", {"size": {"height": 32, "width": 32}}, "`size` is neither an option"),
        ("llava", {"size": {"shortest_edge": 32}}, "`size` is neither an option"),
        ("minicpmv4_6", {"downsample_mode": "4x"}, "`downsample_mode` is neither an option"),
    ),
)
def test_a_wrong_or_ignored_option_is_refused_before_any_example(pair, name, options, message):
    with pytest.raises(InputError, match=message):
        pair(name)[1].with_task(Task(processor_kwargs=options))


def test_sequences_with_different_options_share_a_batch_where_the_model_allows(pair):
    stock, ours = pair("qwen3_vl")
    batch = ours.collate([asked(ours, QUESTION), asked(ours, QUESTION, max_pixels=256)], "left")
    assert batch["image_grid_thw"].tolist() == [[1, 6, 8], [1, 2, 4]]
    assert stock.model(**batch).logits.isfinite().all()
    _, ours = pair("gemma4-channel")
    with pytest.raises(InputError, match="they have different options"):
        ours.collate([asked(ours, QUESTION), asked(ours, QUESTION, max_soft_tokens=140)], "left")


def test_the_options_of_a_run_on_our_smolvlm_classes_hold_on_the_general_path(checkpoints, tmp_path):
    options = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    tuned = checkpoints("smolvlm").processor.with_task(Task(system="Be brief.", processor_kwargs=options))
    tuned.save_pretrained(tmp_path)
    assert asked(StockProcessor.from_pretrained(tmp_path), QUESTION).ids == asked(tuned, QUESTION).ids


def test_a_processor_that_has_padded_a_batch_saves_files_that_still_hear(pair, tmp_path):
    stock, ours = pair("gemma4-channel")
    chats = [[user(tone(0.5))], [user(tone(1))]]
    encode(ours, chats)
    ours.save_pretrained(tmp_path)
    assert_same(encode(AutoProcessor.from_pretrained(tmp_path), chats[0]), stock.inputs(chats[0]))


def test_what_is_no_chat_processor_is_refused(stock_checkpoints):
    processor = AutoProcessor.from_pretrained(stock_checkpoints("qwen3_vl").folder)
    with pytest.raises(InputError, match="is no processor for text and media"):
        ChatCollator(processor.tokenizer)
    processor.chat_template = processor.tokenizer.chat_template = None
    with pytest.raises(InputError, match="it has no chat template"):
        ChatCollator(processor)
