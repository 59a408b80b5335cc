"""`StockProcessor` against the processor that it wraps."""

import json
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video as stock_load_video

import polyvlm
from polyvlm import ChatCollator, InputError
from polyvlm.processors.conversion import as_multimodal
from polyvlm.processors.core.task import Task
from polyvlm.processors.stock.processor import StockProcessor

from ..helpers import encode, image, pil_image, reply, user, video, without, write_video
from .tiny import QUICK, WITH_VIDEO, trl_template

QUESTION = [user(image(90, 60, 1), "What is this?")]
CHATS = [
    QUESTION,
    [user("Just text, and a little longer than the rest.")],
    [user("Compare", image(20, 70, 6), "with", image(100, 40, 7))],
    [user(image(40, 40, 2), image(40, 40, 3), "And?"), reply("Two."), user(image(50, 30, 5), "This one?")],
    [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *QUESTION],
]


def named(*names):
    """Parameters whose first value is a checkpoint's name. Those on the quick ones run by default."""
    cases = [case if isinstance(case, tuple) else (case,) for case in names]
    return [pytest.param(*case, marks=() if case[0] in QUICK else pytest.mark.slow) for case in cases]


@pytest.fixture
def ours(stock):
    return StockProcessor.from_pretrained(stock.folder)


@pytest.fixture
def pair(stock_checkpoints):
    """A function from a name to its checkpoint and polyvlm's processor for that."""
    return lambda name: (stock_checkpoints(name), StockProcessor.from_pretrained(stock_checkpoints(name).folder))


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert actual[name].equal(value), name


def asked(processor, messages, **options):
    return processor.encode_conversation(messages, add_generation_prompt=True, **options)


def labelled(processor, messages, **options):
    """The training ids, and the ids of each run of labels."""
    batch = ChatCollator(processor)([{"messages": messages, "chat_template_kwargs": options}])
    ids, runs, previous = batch["input_ids"][0].tolist(), [], -100
    for label in batch["labels"][0].tolist():
        runs += [[]] * (previous == -100 != label)
        if label != -100:
            runs[-1].append(label)
        previous = label
    return ids, runs


def assert_follows_the_prompt(processor, messages, ids, runs, **options):
    prompt = asked(processor, messages[:-1], **options).ids
    assert ids[: len(prompt) + len(runs[-1])] == prompt + runs[-1]


def tone(seconds):
    return {"type": "audio", "audio": np.sin(np.arange(round(16000 * seconds), dtype=np.float32) / 9) / 2}


# Inputs.


def test_a_chat_gets_the_stock_inputs_alone_and_in_a_batch(stock, ours):
    for chat in CHATS:
        assert_same(encode(ours, chat), stock.inputs(chat))
    assert_same(encode(ours, CHATS), stock.inputs(CHATS))
    right = ours.collate([asked(ours, chat) for chat in CHATS[:4]], "right")
    assert_same(right, stock.inputs(CHATS[:4], {"padding_side": "right"}))
    assert ours.apply_chat_template(CHATS) == stock.processor.apply_chat_template(CHATS)


def test_an_item_holds_its_inputs_alone_and_knows_its_placeholders(stock, ours):
    sequence = asked(ours, CHATS[2])
    parts = [part for part in CHATS[2][0]["content"] if part["type"] == "image"]
    for item, extent, part in zip(sequence.items, sequence.extents, parts, strict=True):
        alone = stock.inputs([user(part, "x")])
        assert_same(item.tensors, without(alone, "input_ids", "attention_mask", *ours.token_input_names))
        placeholder = stock.model.config.image_token_id
        assert sequence.ids[extent.start : extent.stop].count(placeholder) == (alone["input_ids"] == placeholder).sum()


def test_a_prompt_with_generated_ids_continues_as_generate_does(stock, ours):
    greedy = {"do_sample": False, "suppress_tokens": ours.placeholder_ids}
    replies = [
        stock.model.generate(**stock.inputs(chat), **greedy, min_new_tokens=4, max_new_tokens=4)[0, -4:].tolist()
        for chat in CHATS[:3]
    ]
    sequences = [asked(ours, chat).extended(ids[:-1]) for chat, ids in zip(CHATS, replies, strict=False)]
    batch = ours.collate(sequences, "left", length=max(len(sequence.ids) for sequence in sequences) + 2)
    output = stock.model.generate(**batch, **greedy, min_new_tokens=1, max_new_tokens=1)
    assert output[:, -1].tolist() == [ids[-1] for ids in replies]


def test_a_truncated_example_keeps_the_logits_of_its_start(stock, ours):
    example = {"messages": [*QUESTION, reply("A cat."), user(image(30, 80, 4), "And this?"), reply("A dog.")]}
    second = ChatCollator(ours).encode(example).extents[1]
    whole, short = (ChatCollator(ours, length)([example]) for length in (None, second.start + 1))
    assert short["input_ids"].shape[1] == second.start
    logits = stock.model(**whole).logits[:, : second.start]
    torch.testing.assert_close(stock.model(**short).logits, logits, atol=1e-4, rtol=0)


def test_pixels_that_were_removed_are_left_out_and_their_layout_stays(stock, ours):
    sequences = [asked(ours, chat) for chat in CHATS[:4]]
    for item in (item for sequence in sequences for item in sequence.items):
        del item.tensors["pixel_values"]
    assert_same(ours.collate(sequences, "left"), without(stock.inputs(CHATS[:4]), "pixel_values"))


@pytest.mark.parametrize("name", named("gemma4-channel", "gemma3", "llava_next"))
def test_a_system_prompt_may_be_a_string(pair, name):
    stock, ours = pair(name)
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    expected = stock.inputs(CHATS[-1] if name == "llava_next" else chat)  # Its template drops a string.
    assert_same(encode(ours, chat), expected)
    assert_same(
        encode(ours.with_task(Task(system="Be brief.", prompt="What is this?")), [user(image(90, 60, 1))]), expected
    )


def test_training_and_inference_write_a_system_prompt_as_the_task_does(pair):
    """Gemma 4's template writes a space after typed parts, and none after a string."""
    _, ours = pair("gemma4-channel")
    expected = asked(ours.with_task(Task(system="Be brief.")), QUESTION).ids
    assert asked(ours, CHATS[-1]).ids == expected
    assert labelled(ours, [*CHATS[-1], reply("Yes.")])[0][: len(expected)] == expected


def test_a_template_that_reads_only_a_string_gets_the_system_prompt_as_one(pair):
    stock, ours = pair("gemma4-channel")
    ours.chat_template = trl_template("gemma4_v6")
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    assert_same(encode(ours, CHATS[-1]), stock.inputs(chat, chat_template=ours.chat_template))


@pytest.mark.slow
def test_threads_that_share_a_processor_do_not_disturb_each_other(pair):
    _, ours = pair("mistral3")
    batches = [CHATS, [[user("[INST] a " * 200)]]] * 20
    with ThreadPoolExecutor(4) as pool:
        for chats, actual in zip(batches, list(pool.map(partial(encode, ours), batches)), strict=True):
            assert_same(actual, encode(ours, chats))


def test_a_document_is_an_image_for_each_page(pair, tmp_path):
    stock, ours = pair("qwen3_vl")
    pages = [pil_image(40, 60, seed) for seed in (1, 2)]
    pages[0].save(tmp_path / "scan.tiff", save_all=True, append_images=pages[1:])
    actual = encode(ours, [user({"type": "document", "path": str(tmp_path / "scan.tiff")}, "Read.")])
    assert_same(actual, stock.inputs([user(*({"type": "image", "image": page} for page in pages), "Read.")]))


def test_images_are_read_as_for_our_families_and_within_the_limits(pair, monkeypatch):
    stock, ours = pair("qwen3_vl")
    clear, white = (Image.new(*how) for how in (("RGBA", (40, 40)), ("RGB", (40, 40), "white")))
    assert_same(
        encode(ours, [user({"type": "image", "image": clear})]), stock.inputs([user({"type": "image", "image": white})])
    )
    monkeypatch.setenv("POLYVLM_LIMIT_PROMPT_TOKENS", "40")
    with pytest.raises(InputError, match=r"at least 48 tokens, and the limit is 40"):
        encode(ours, [user(*[image(64, 64)] * 20)])


def test_items_that_bear_on_each_other_are_one_item(stock_checkpoints):
    """transformers' LLaVA-OneVision tiles an image only if it is the prompt's only one."""
    from transformers import LlavaOnevisionImageProcessor, LlavaOnevisionProcessor, LlavaOnevisionVideoProcessor

    base = stock_checkpoints("llava").processor
    images = LlavaOnevisionImageProcessor(size={"height": 16, "width": 16}, image_grid_pinpoints=[[16, 32], [32, 16]])
    options = {"num_image_tokens": 16, "vision_feature_select_strategy": "full", "chat_template": base.chat_template}
    stock = LlavaOnevisionProcessor(images, base.tokenizer, LlavaOnevisionVideoProcessor(), **options)
    ours, padding = as_multimodal(stock), {"padding": True, "padding_side": "left"}
    assert len(asked(ours, CHATS[2]).items) == 1
    assert_same(encode(ours, CHATS[:3], **padding), encode(stock, CHATS[:3], processor_kwargs=padding))


# Video and audio.


@pytest.mark.parametrize("name", named(*WITH_VIDEO))
@pytest.mark.parametrize("options", [{}, {"fps": 1}, {"num_frames": 6}])
def test_a_video_file_gives_the_tensors_of_the_stock_sampling(pair, tmp_path, name, options):
    stock, ours = pair(name)
    path = write_video(tmp_path / "clip.mp4", 30, 10)
    chat = [user({"type": "video", "path": path}, image(40, 30), "What happens?")]
    if not all(map(ours.takes, options)):  # The stock processor would ignore it.
        with pytest.raises(InputError, match=f"`{min(options)}` is neither an option"):
            encode(ours, chat, **options)
        return
    frames, metadata = stock_load_video(path, backend="pyav")
    sampled = {"video_metadata": [metadata]} | (options and {"fps": None, "num_frames": None} | options)
    reference = stock.processor
    if name.startswith("gemma4") and "fps" in options:  # Its default number of frames would outrank the rate.
        reference = AutoProcessor.from_pretrained(stock.folder)
        reference.video_processor.num_frames = None
    expected = encode(
        reference, [user({"type": "video", "video": frames}, image(40, 30), "What happens?")], processor_kwargs=sampled
    )
    assert_same(encode(ours, chat, **options), expected)


@pytest.mark.parametrize("name", named(*WITH_VIDEO))
def test_videos_of_different_lengths_share_a_batch(pair, tmp_path, name):
    stock, ours = pair(name)
    paths = [write_video(tmp_path / f"{frames}.mp4", frames, 4) for frames in (3, 12)]
    chats = [*([user({"type": "video", "path": path}, "What happens?")] for path in paths), [user(video(2))]]
    chats += [QUESTION] * (name != "glm4v")  # That model takes no image in a batch with a video.
    together = stock.model.generate(**encode(ours, chats), do_sample=False, max_new_tokens=1)[:, -1]
    assert together.tolist() == [stock.model(**encode(ours, chat)).logits[0, -1].argmax() for chat in chats]


def test_frames_keep_their_times(pair, tmp_path):
    _, ours = pair("qwen3_vl")
    clip = polyvlm.load_video(write_video(tmp_path / "clip.mp4", 40, 10), fps=1)
    metadata = {"fps": 10, "total_num_frames": 40, "frames_indices": [0, 10, 20, 30]}
    timed = encode(ours, [user({"type": "video", "video": clip})])
    assert_same(timed, encode(ours, [user({"type": "video", "video": clip.frames})], video_metadata=[metadata]))
    assert re.findall(r"([\d.]+) seconds>", ours.decode(timed["input_ids"][0])) == ["0.5", "2.5"]
    with pytest.raises(InputError, match="its frames have no times"):
        encode(ours, [user({"type": "video", "video": clip.frames})], fps=1)


@pytest.mark.slow
def test_a_processor_that_does_not_sample_gets_a_bounded_number_of_frames(pair, tmp_path):
    _, ours = pair("internvl")
    chat = [user({"type": "video", "path": write_video(tmp_path / "clip.mp4", 50, 10)})]
    assert [len(encode(ours, chat, **options)["pixel_values"]) for options in ({}, {"do_sample_frames": False})] == [
        32,
        50,
    ]


def test_audio_gets_the_stock_inputs_unless_it_would_be_cut(pair):
    stock, ours = pair("gemma4-channel")
    chats = [[user(tone(0.5), "Hear.")], QUESTION, [user(tone(6), image(30, 30), tone(1))]]
    assert_same(encode(ours, chats), stock.inputs(chats))
    with pytest.raises(InputError, match="the audio lasts 31 s, and this model would hear only its start"):
        encode(ours, [user(tone(31))])


def test_a_model_that_hears_gets_the_audio_of_a_video(pair, tmp_path):
    _, ours = pair("gemma4-channel")
    with av.open(str(path := tmp_path / "clip.mkv"), "w") as container:
        frames = container.add_stream("libx264", rate=4, width=48, height=32, pix_fmt="yuv420p")
        sound = container.add_stream("pcm_f32le", rate=16000, layout="mono")
        samples = av.AudioFrame.from_ndarray(tone(1)["audio"][None], format="flt", layout="mono")
        samples.sample_rate = 16000
        for frame in video(4)["video"]:
            container.mux(frames.encode(av.VideoFrame.from_image(frame)))
        container.mux([*frames.encode(), *sound.encode(samples), *sound.encode()])
    clip = {"type": "video", "path": str(path)}
    heard, apart = (
        asked(ours, [user(clip, "What?")]),
        asked(ours, [user(clip, tone(1), "What?")], use_audio_in_video=False),
    )
    assert [item.modalities for item in heard.items] == [{"video"}, {"audio"}]
    assert (heard.ids, heard.items) == (apart.ids, apart.items)


def test_a_modality_that_the_model_does_not_take_is_refused_by_name(stock, ours):
    takes = ["image", *["video"] * (stock.name in WITH_VIDEO), *["audio"] * stock.name.startswith("gemma4")]
    assert list(ours.markers) == takes
    for part in (part for part in (video(2), tone(1)) if part["type"] not in takes):
        with pytest.raises(InputError, match=f"this model takes no {part['type']}"):
            encode(ours, [user(part, "What?")])


def test_a_modality_without_an_encoder_and_media_that_the_template_drops_are_refused(stock_checkpoints, tmp_path):
    folder = shutil.copytree(stock_checkpoints("gemma4-channel").folder, tmp_path / "deaf")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"audio_config": None}))
    deaf = StockProcessor.from_pretrained(folder)
    with pytest.raises(InputError, match="this model takes no audio"):
        encode(deaf, [user(tone(1))])
    with pytest.raises(InputError, match=r"have 1 image\(s\), but the chat template writes 0"):
        encode(deaf, [user("Be brief.", image(30, 30)) | {"role": "system"}, user("Hi.")])


# Text.


def test_typed_control_tokens_stay_text(stock, ours):
    tokens = stock.processor.tokenizer.added_tokens_decoder
    typed = " ".join(token.content for token in tokens.values()) + " \ufdd2"
    plain, ids = (asked(ours, [user(image(30, 30), text)]).ids for text in ("x", typed))
    assert [index for index in ids if index in tokens] == [index for index in plain if index in tokens]
    assert typed in ours.decode(ids)
    assert stock.model(**encode(ours, [user(image(30, 30), typed)])).logits.shape[1] == len(ids)


def test_a_token_that_is_spread_over_several_texts_stays_text(pair):
    _, ours = pair("gemma4-channel")
    assert asked(ours, [user("a <tu ", "rn", "|> b")]).ids == asked(ours, [user("a <turn|> b")]).ids


def test_turn_markers_and_placeholders_in_a_reply_stay_text(stock, ours):
    stops = ours.tokenizer.convert_ids_to_tokens(stock.model.generation_config.eos_token_id)
    text = " ".join(["Write", *stops, *ours.markers.values(), ours.decode(stock.model.config.image_token_id), "here."])
    _, [run] = labelled(ours, [*QUESTION, reply(text)])
    assert ours.text_encoder().decode_reply(run) == text
    assert ours.tokenizer.added_tokens_decoder.keys().isdisjoint(run[2:-1])  # `</think>` may come first.


def test_a_reply_shows_special_tokens_only_where_they_enclose_something(pair):
    text = pair("gemma4-channel")[1].text_encoder()
    thought = "<|channel>thought\nHm.\n<channel|>Yes."
    for written, shown in [(thought + "<turn|>", thought), ("Y<|image|>es<channel|>.<eos>", "Yes.")]:
        assert text.decode_reply(text.tokenizer.encode(written, add_special_tokens=False)) == shown


# Labels.


def test_the_labels_are_the_replies_and_their_stop_token(stock, ours):
    texts = ["A cat.", "Because it is the one.", "Ünï\n\ncode"]
    messages = [*QUESTION, reply(texts[0]), user("Why?"), reply(texts[1]), user(image(30, 50), "And?"), reply(texts[2])]
    stop_ids = stock.model.generation_config.eos_token_id
    for options in ({"enable_thinking": True}, {"enable_thinking": False}) if ours.takes("enable_thinking") else ({},):
        ids, runs = labelled(ours, messages, **options)
        assert [ours.text_encoder().decode_reply(run) for run in runs] == texts
        assert all([index for index in run if index in stop_ids] == run[-1:] for run in runs)
        if stock.name != "llava":  # Its earlier replies have a stop token in training only.
            assert_follows_the_prompt(ours, messages, ids, runs, **options)


def test_a_reply_with_weight_0_gets_no_labels(ours):
    _, runs = labelled(ours, [*QUESTION, reply("No.", weight=0), user("Again."), reply("Yes.")])
    assert [ours.text_encoder().decode_reply(run) for run in runs] == ["Yes."]


REASONED = reply("Yes.", reasoning_content="Hm.")
THOUGHT, CHANNEL = "Hm.\n</think>\n\nYes.<|im_end|>", "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"
LFM_THOUGHT = "<think>Hm.</think>Yes.<|im_end|>"


@pytest.mark.parametrize(
    ("name", "template", "options", "answer", "expected"),
    named(
        ("qwen3_vl", "qwen3_5_think", {}, reply("Yes."), ["Yes.<|im_end|>", "\n</think>\n\nYes.<|im_end|>"]),
        ("qwen3_vl", "qwen3_5_nothink", {}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5-thinking", None, {}, REASONED, ["Yes.<|im_end|>", THOUGHT]),
        ("qwen3_5-thinking", None, {}, reply("<think>\nHm.\n</think>\n\nYes."), ["Yes.<|im_end|>", THOUGHT]),
        ("qwen3_5", "qwen3_6", {"preserve_thinking": True}, REASONED, [THOUGHT] * 2),
        ("qwen3_5", "qwen3_6_v2", {"enable_thinking": False}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5", "qwen3_8_v2", {"enable_thinking": False}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5", "qwen3_8", {}, REASONED, [THOUGHT] * 2),
        ("gemma4-channel", None, {}, reply("Yes."), ["Yes.<turn|>"] * 2),
        ("gemma4-channel", "gemma4_v6", {}, reply("Yes."), ["Yes.<turn|>"] * 2),
        ("gemma4-channel", None, {"enable_thinking": True}, REASONED, ["Yes.<turn|>", CHANNEL]),
        ("lfm2_vl", None, {}, reply("Yes.", thinking="Hm."), [LFM_THOUGHT] * 2),
        ("lfm2_vl", "lfm2_2_5_vl", {}, REASONED, ["Yes.<|im_end|>", LFM_THOUGHT]),
        ("mistral3", None, {}, REASONED, ["[THINK]Hm.[/THINK]Yes.</s>"] * 2),
        ("glm4v", None, {}, reply("Yes."), ["Yes.<|user|>"] * 2),
    ),
)
def test_labels_where_the_prompt_is_no_prefix_of_the_chat(pair, name, template, options, answer, expected):
    _, ours = pair(name)
    if template:
        ours.chat_template = trl_template(template)
    messages = [*QUESTION, answer, user("Sure?"), answer]
    ids, runs = labelled(ours, messages, **options)
    assert [ours.decode(run) for run in runs] == expected
    assert_follows_the_prompt(ours, messages, ids, runs, **options)


@pytest.mark.parametrize("name", named("qwen3_vl", "qwen2_5_vl"))
def test_a_line_break_that_starts_a_reply_does_not_fuse_with_the_prompt(pair, name):
    ours, messages = pair(name)[1], [*QUESTION, reply("\nYes.")]
    ids, runs = labelled(ours, messages)
    assert list(map(ours.decode, runs)) == ["\nYes.<|im_end|>"]
    assert_follows_the_prompt(ours, messages, ids, runs)


def test_the_response_of_a_tool_gets_no_labels(pair):
    _, ours = pair("gemma4-channel")
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {"at": 1}}}]}
    _, runs = labelled(ours, [*QUESTION, call, {"role": "tool", "tool_call_id": "1", "content": "red"}, reply("Red.")])
    assert list(map(ours.decode, runs)) == ["<|tool_call>call:look{at:1}<tool_call|><|tool_response>", "Red.<turn|>"]


def test_the_stop_token_comes_from_the_generation_config_also_for_an_adapter(stock_checkpoints, tmp_path):
    base = shutil.copytree(stock_checkpoints("qwen3_vl").folder, tmp_path / "base")
    processor = StockProcessor.from_pretrained(base)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": processor.tokenizer.pad_token_id}))
    processor.save_pretrained(tmp_path / "adapter")
    messages = [*QUESTION, reply("One."), user("And?"), reply("Two.")]

    def labels():
        ours = StockProcessor.from_pretrained(tmp_path / "adapter")
        return list(map(ours.decode, labelled(ours, messages)[1]))

    assert labels() == ["One.<|im_end|>", "Two.<|im_end|>"]
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert labels() == ["One.<|im_end|>", "Two.<|im_end|><|endoftext|>"]


def test_the_collator_takes_the_stock_processor_and_the_model_its_batch(stock):
    examples = [{"messages": [*chat, reply("Yes" + "!" * number)]} for number, chat in enumerate(CHATS[:3])]
    collator = pickle.loads(pickle.dumps(ChatCollator(stock.processor)))
    counts = [(collator([example])["labels"] != -100).sum() for example in examples]
    losses = [stock.model(**collator([example])).loss * count for example, count in zip(examples, counts, strict=True)]
    torch.testing.assert_close(stock.model(**collator(examples)).loss, sum(losses) / sum(counts), atol=1e-4, rtol=0)


# Options.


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
