"""SmolVLM2 beside transformers' classes, on a tiny model and on the released weights."""

import json
import os
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
import transformers
from num2words import num2words
from peft import LoraConfig, get_peft_model
from transformers import AutoProcessor

import polyvlm
from polyvlm import Chat, InputError
from polyvlm.loading.load import load_processor
from polyvlm.processors.core.task import Task
from polyvlm.processors.smolvlm.version2 import spell

from ..helpers import GREEDY, assert_close, count_calls, encode, image, read_json, user, video, write_video
from ..tiny.smolvlm import VIDEO_HUB_ID
from ..training.runs import chat, train, write_examples
from .test_smolvlm import CHATS, assert_same, photo, stock_pair

OPTIONS = {"max_image_size": {"longest_edge": 16}, "size": {"longest_edge": 40}, "num_frames": 3, "fps": 2}


@pytest.fixture
def smol(checkpoints):
    return checkpoints("smolvlm2")


def clip(path):
    return {"type": "video", "path": str(path)}


def stock_inputs(processor, path, question="What?", **options):
    """transformers' class needs `torchcodec` for a file, so it gets all the frames and samples from those."""
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
        rate = float(stream.average_rate)
    metadata = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}
    options |= {"video_metadata": [metadata], "do_sample_frames": True}
    return encode(processor, [user({"type": "video", "video": frames}, question)], processor_kwargs=options)


def assert_same_input(mine, theirs):
    assert mine.input_ids.equal(theirs.input_ids)
    assert mine.pixel_values_videos.equal(theirs.pixel_values[0].flatten(1))


def test_an_adapter_of_the_stock_class_gives_its_logits(smol, tmp_path):
    stock, processor = stock_pair(smol.folder)
    tuned = get_peft_model(stock, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path)
    assert_same(polyvlm.load(tmp_path), (tuned, processor), CHATS)


@pytest.mark.parametrize(
    ("frames", "rate", "options", "count"),
    [
        (90, 30, {}, 3),
        (5, 25, {}, 1),
        (135, "30000/1001", {}, 5),
        (210, 3, {}, 64),  # The first and the last second are left out.
        (210, 30, {"num_frames": 2}, 2),
        (60, 30, {"num_frames": 8}, 2),
        (60, 30, {"num_frames": 8, "fps": 10}, 8),
        (6, 2, {"fps": 5}, 6),
    ],
    ids=str,
)
def test_a_file_is_sampled_and_introduced_as_by_the_stock_processor(smol, tmp_path, frames, rate, options, count):
    path = write_video(tmp_path / "clip.mp4", frames, rate)
    mine = smol.inputs([user(clip(path), "What?")], **options)
    assert mine.video_num_frames.tolist() == [count]
    assert_same_input(mine, stock_inputs(AutoProcessor.from_pretrained(smol.folder), path, **options))


def test_frames_without_times_give_the_stock_logits(smol):
    stock, messages = stock_pair(smol.folder), [user("See", video(26), "What?")]
    assert_same((smol.model, smol.processor), stock, [messages], do_sample_frames=False)


def test_frames_have_their_true_times_at_a_variable_rate(smol, shared):
    mine = smol.inputs([user(clip(shared / "media/vfr.mp4"))])
    grey = (mine.pixel_values_videos.mean(1) + 1) * 127.5
    assert [f"00:{second:02d}" for second in (grey / 62.5 + 0.05).int()] == times_in(smol, mine)
    assert len(set(times_in(smol, mine))) > 2


def times_in(smol, inputs):
    return [text[:5] for text in smol.processor.decode(inputs.input_ids[0]).split("Frame from ")[1:]]


def test_loaded_frames_keep_their_times(smol, tmp_path):
    frames = polyvlm.load_video(write_video(tmp_path / "clip.mp4", 130, 2), fps=1 / 31)
    assert times_in(smol, smol.inputs([user({"type": "video", "video": frames})])) == ["00:00", "00:31"]


@torch.no_grad()
def test_an_image_and_a_video_share_a_prompt(smol):
    """The stock processor loses the image there, so its model gets the tiles of both from separate calls."""
    (stock, processor), picture, frames = stock_pair(smol.folder), image(90, 60), video(2)
    mine = smol.inputs([user(frames, "and", picture)])
    tiles = [encode(processor, [user(part)], do_sample_frames=False).pixel_values for part in (frames, picture)]
    assert_close(smol.model(**mine).logits, stock(input_ids=mine.input_ids, pixel_values=torch.cat(tiles, 1)).logits)


def test_counts_are_spelled_as_by_num2words():
    numbers = [*range(2200), 21_000, 100_001, 999_999, 1_000_000, 1_000_099, 2_100_000]
    assert list(map(spell, numbers)) == list(map(num2words, numbers))


@pytest.mark.parametrize("options", [{"num_frames": 0}, {"fps": -1}, {"fps": "1"}], ids=str)
def test_bad_sampling_is_refused_in_a_call_and_in_a_task(smol, shared, options):
    with pytest.raises(InputError, match=next(iter(options))):
        smol.inputs([user(clip(shared / "media/snd.mp4"))], **options)
    with pytest.raises(InputError, match=next(iter(options))):
        smol.processor.with_task(Task(processor_kwargs=options))


def test_a_saved_task_holds_in_transformers_class_and_can_be_dropped(smol, tmp_path):
    path, folder = write_video(tmp_path / "clip.mp4", 20, 10), shutil.copytree(smol.folder, tmp_path / "tuned")
    smol.processor.with_task(Task(processor_kwargs={"fps": 9})).with_task(
        Task(processor_kwargs=OPTIONS)
    ).save_pretrained(folder)
    messages = [user(clip(path), "What?")]
    mine = encode(load_processor(str(folder)), messages)
    assert mine.pixel_values_videos.shape == (3, 3 * 16 * 16)
    assert_same_input(mine, stock_inputs(AutoProcessor.from_pretrained(folder), path))
    assert load_processor(str(folder), "none").to_dict() == smol.processor.to_dict()


def test_chat_takes_the_stock_processor(smol):
    stock, content = AutoProcessor.from_pretrained(smol.folder), [video(2), image(40, 30), "What?"]
    assert Chat(smol.model, stock).send(content, **GREEDY) == Chat(smol.model, smol.processor).send(content, **GREEDY)


def test_replies_use_the_cache_although_the_released_config_turns_it_off(smol, tmp_path):
    shutil.copytree(smol.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(read_json(tmp_path / "config.json") | {"use_cache": False}))
    generation = {"_from_model_config": True, "eos_token_id": smol.processor.tokenizer.eos_token_id}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))

    def widths(folder):
        model, processor = polyvlm.load(folder)
        calls, conversation = count_calls(model.get_decoder().layers[0]), Chat(model, processor)
        conversation.send([image(40, 30), "What?"], **GREEDY)
        conversation.send("And?", **GREEDY)
        list(polyvlm.predict(model, processor, [{"messages": [user("Hi")]}] * 2, **GREEDY))
        return [hidden.shape[1] for hidden in calls]

    assert widths(tmp_path) == widths(smol.folder)
    assert widths(tmp_path)[1:5] == [1] * 4


def official_copy(smol, folder):
    """The checkpoint with the released files, in which the video processor has no settings of its own."""
    shutil.copytree(smol.folder, folder)
    settings = read_json(folder / "processor_config.json")
    sampling = {"video_sampling": settings.pop("video_processor")["video_sampling"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings.pop("image_processor") | sampling))
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("code", ["bundled", "base"])
@pytest.mark.parametrize("options", [OPTIONS, {"num_frames": 1}], ids=["tiling", "sampling"])
def test_an_export_gives_transformers_classes_the_frames_of_training(smol, tmp_path, monkeypatch, code, options):
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4", 20, 10)
    write_examples("examples.jsonl", [chat("<video>What?", videos=["a.mp4"])])
    flags = f"--processor-kwargs {json.dumps(options, separators=(',', ':'))}"
    assert train(official_copy(smol, tmp_path / "base"), "run", flags) == 0
    polyvlm.export("run", "out", code, check=False)
    model, processor = polyvlm.load("run")
    stock = transformers.SmolVLMForConditionalGeneration.from_pretrained("out")
    mine = encode(processor, [user(clip("a.mp4"), "What?")])
    theirs = stock_inputs(transformers.SmolVLMProcessor.from_pretrained("out"), "a.mp4")
    assert_same_input(mine, theirs)
    assert_close(model(**mine).logits, stock(**theirs).logits)


WITHOUT_OPTIONAL_PACKAGES = """
import sys, polyvlm, transformers
from polyvlm.cli.main import main

try:
    transformers.AutoProcessor.from_pretrained(sys.argv[1])
    raise SystemExit("num2words is not blocked")
except ImportError:
    pass
assert main(["train", sys.argv[1], "examples.jsonl", "--out", "run", "--max-steps", "1"]) == 0
assert main(["eval", "run", "examples.jsonl", "--metric", "exact", "--out", "scores", "--max-new-tokens", "2"]) == 0
polyvlm.export("run", "bundled")
polyvlm.export("run", "base", "base")
"""


@pytest.mark.slow
def test_training_scoring_and_exporting_need_neither_num2words_nor_torchcodec(smol, tmp_path):
    blocker = tmp_path / "blocker"  # On the path, it also reaches the process that checks an export.
    blocker.mkdir()
    (blocker / "sitecustomize.py").write_text("import sys; sys.modules.update(num2words=None, torchcodec=None)")
    write_video(tmp_path / "a.mp4", 20, 10)
    write_examples(tmp_path / "examples.jsonl", [chat("<video>What?", videos=["a.mp4"])])
    path = os.pathsep.join(filter(None, [str(blocker), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_PACKAGES, smol.folder]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)


def assert_both_paths_reply_as_transformers(ours, stock, part, question, inputs, **options):
    """`Chat` with our classes and with transformers', against a plain `generate` on `inputs`. Returns the reply."""
    expected = stock[0].generate(**inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    text = stock[1].decode(expected.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    for model, processor in (ours, stock):
        prompts, logits = [], []
        with (
            model.get_input_embeddings().register_forward_pre_hook(lambda _, args, seen=prompts: seen.append(args[0])),
            model.lm_head.register_forward_hook(lambda *call, seen=logits: seen.append(call[-1][0, -1].clone())),
        ):
            reply = Chat(model, processor, **options).send([part, question], max_new_tokens=8)
        steps = len(expected.logits)  # Earlier calls belong to the check of what is safe for transformers' class.
        assert prompts[-steps].equal(inputs.input_ids)
        assert_close(torch.stack(logits[-steps:]), torch.cat(expected.logits), 1e-3)
        assert reply.strip() == text.strip()
    return text


def compare_an_image_and_a_video(source, folder):
    """The video shows a flower and then a pagoda, each for a second."""
    ours, stock, question = polyvlm.load(source, dtype="float32"), stock_pair(source), "What colour is the flower?"
    with av.open(path := folder / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=5, width=320, height=214)
        for name in ["flower"] * 5 + ["china"] * 5:
            container.mux(stream.encode(av.VideoFrame.from_image(photo(name, 320, 214)["image"])))
        container.mux(stream.encode())
    picture, unsplit = photo("flower"), {"do_image_splitting": False}
    still = encode(stock[1], [user(picture, question)], processor_kwargs=unsplit)
    moving = stock_inputs(stock[1], path, question)
    assert moving.pixel_values.shape[1] == 2
    return [
        assert_both_paths_reply_as_transformers(ours, stock, picture, question, still, **unsplit),
        assert_both_paths_reply_as_transformers(ours, stock, clip(path), question, moving),
    ]


@pytest.mark.slow
def test_our_classes_and_the_general_path_reply_as_transformers(smol, tmp_path):
    compare_an_image_and_a_video(smol.folder, tmp_path)


@pytest.mark.demo
def test_on_the_released_weights_our_classes_and_the_general_path_reply_as_transformers(tmp_path):
    replies = compare_an_image_and_a_video(VIDEO_HUB_ID, tmp_path)
    assert "orange" in replies[0].lower(), replies


@pytest.mark.demo
def test_the_released_processors_agree(shared):
    ours, stock = load_processor(VIDEO_HUB_ID), AutoProcessor.from_pretrained(VIDEO_HUB_ID)
    path, messages = shared / "media/nasa_13013.mp4", [user("See", photo("china"), "What is it?")]
    assert_same_input(encode(ours, [user(clip(path), "What?")]), stock_inputs(stock, path))
    mine, theirs = encode(ours, messages), encode(stock, messages)
    assert mine.input_ids.equal(theirs.input_ids)
    assert mine.pixel_values.equal(theirs.pixel_values[0])
