"""`predict`, `Chat`, the commands and the server give the greedy text of a plain `generate`."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import transformers as hf

import polyvlm
from polyvlm import Chat, InputError
from polyvlm.cli.main import main
from polyvlm.processors.conversion import as_multimodal

from ..helpers import assert_close, count_calls, encode, image, pil_image, read_lines, reply, user, video, write_video
from .tiny import WITH_VIDEO

pytestmark = pytest.mark.filterwarnings("error:(?!.*image and video .* Glm4v).*failed a check")

EIGHT = {"max_new_tokens": 8}
CHATS = [
    [user(image(90, 60, 1), "What is this?")],
    [user("Just text, and a little longer than the rest.")],
    [user("Compare", image(20, 70, 6), "with", image(100, 40, 7))],
    [user(image(40, 40, 2), "And?"), reply("One."), user(image(50, 30, 5), "This one?")],
]


def tone(seconds):
    return {"type": "audio", "audio": np.sin(np.arange(round(16000 * seconds), dtype=np.float32) / 9) / 2}


def plain_text(stock, messages):
    """What transformers alone replies."""
    return as_multimodal(stock.processor).text_encoder().decode_reply(stock.generate(messages))


def watch():
    """Keywords of `generate`, and the list that they fill with each step's scores."""
    seen = []
    return {"logits_processor": [lambda _, scores: seen.append(scores.clone()) or scores]}, seen


def exclaiming(stock):
    """Random bytes would not give the same ids again, so no cache would be kept past them."""
    return {"sequence_bias": [[[stock.processor.tokenizer.convert_tokens_to_ids("!")], 100.0]]}


def send_and_compare(stock, chat, content, processor=None, **settings):
    """Send `content`, and check the scores of every step against a plain `generate` on the whole conversation."""
    (watching, seen), (watching_plain, seen_plain) = watch(), watch()
    answer = chat.send(user(*content)["content"], max_new_tokens=4, **watching, **settings)
    messages = [reply(m["content"]) if m["role"] == "assistant" else m for m in chat.messages[:-1]]
    inputs = encode(processor, messages) if processor else stock.inputs(messages)
    ids = stock.model.generate(**inputs, do_sample=False, max_new_tokens=4, **watching_plain, **settings)
    assert_close(seen, seen_plain)
    decoder = as_multimodal(stock.processor).text_encoder()
    assert answer == decoder.decode_reply(ids[0, inputs["input_ids"].shape[1] :].tolist())


def test_predict_in_a_mixed_batch(stock):
    model, processor = polyvlm.load(stock.folder, dtype="float32")
    calls = count_calls(model.lm_head)
    texts = [prediction.text for prediction in polyvlm.predict(model, processor, CHATS, **EIGHT)]
    assert texts == [plain_text(stock, messages) for messages in CHATS]
    assert len(calls[-1]) > 1 or len(calls[-9]) > 1


def test_two_chats_take_turns_with_new_media(stock):
    """One keeps its whole cache, and the other's random bytes make it go back."""
    chats = [Chat(stock.model, stock.processor) for _ in range(2)]
    # A random reply may hold a control token, which only polyvlm's processor keeps as text in the next turn.
    settings = (exclaiming(stock), {"processor": as_multimodal(stock.processor)})
    for turn, text in enumerate(("What is this?", "Sure?", "And this?", "Thanks.")):
        for index, chat in enumerate(chats):
            media = [] if turn % 2 else [image(90 - 50 * index, 60 + 20 * turn, turn + index)]
            send_and_compare(stock, chat, [*media, text], **settings[index])


@pytest.mark.slow
def test_videos_and_audio_are_answered_or_refused(stock):
    processor = as_multimodal(stock.processor)
    media = {"video": [video(4, 1), video(2, 2)], "audio": [tone(0.6), tone(0.3)]}
    for modality, is_taken in (("video", stock.name in WITH_VIDEO), ("audio", stock.name.startswith("gemma4"))):
        chat, chats = Chat(stock.model, processor), [[user(part, "What is this?")] for part in media[modality]]
        together = list(polyvlm.predict(stock.model, processor, [*chats, CHATS[0]], max_new_tokens=4))
        if not is_taken:
            assert f"takes no {modality}" in together[0].error
            assert together[2].text is not None
            with pytest.raises(InputError, match=f"takes no {modality}"):
                chat.send(chats[0][0]["content"])
            continue
        alone = polyvlm.predict(stock.model, processor, [*chats, CHATS[0]], batch_size=1, max_new_tokens=4)
        assert together == list(alone)
        assert not any(prediction.error for prediction in together)
        # GLM's class takes no image beside a video.
        for part in (media[modality][0], "Or" if stock.name == "glm4v" else image(40, 50), media[modality][0]):
            send_and_compare(stock, chat, [part, "And this?"], processor, **exclaiming(stock))


@pytest.mark.parametrize(("name", "keeps_cache"), [("qwen3_vl", True), ("qwen3_5", False)])
def test_a_follow_up_reuses_the_cache_or_else_the_features(stock_checkpoints, name, keeps_cache):
    """Qwen3.5's template rewrites the earlier turn, and its recurrent layers cannot go back."""
    stock = stock_checkpoints(name)
    model = stock.load()
    chat, encoded = Chat(model, stock.processor), count_calls(model.model.visual)
    chat.send(CHATS[0][0]["content"], max_new_tokens=2, **exclaiming(stock))
    assert len(encoded) == 1  # A single question runs no check.
    chat.send("Why?", max_new_tokens=2, **exclaiming(stock))

    encoded, embedded = count_calls(model.model.visual), count_calls(model.get_input_embeddings())
    chat.send("Why?", max_new_tokens=2)
    assert encoded == []
    assert (embedded[0].shape[1] < stock.inputs(CHATS[0]).input_ids.shape[1]) == keeps_cache


def test_streams_in_threads_do_not_disturb_each_other(stock_checkpoints):
    stock = stock_checkpoints("qwen3_vl")
    model = stock.load()
    turns = [[[image(90, 60, 1), "What?"], "Why?"], [[image(20, 70, 6), image(100, 40, 7), "Which?"], "How?"]]

    def talk(contents):
        chat = Chat(model, stock.processor)
        return ["".join(chat.stream(content, **EIGHT)) for content in contents]

    expected = list(map(talk, turns))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(talk, turns * 2)) == expected * 2
    chats = [Chat(model, stock.processor) for _ in turns]
    for turn in range(2):
        streams = [chat.stream(contents[turn], **EIGHT) for chat, contents in zip(chats, turns, strict=True)]
        texts = ["".join(pieces) for pieces in zip(*zip_longest(*streams, fillvalue=""), strict=True)]
        assert texts == [replies[turn] for replies in expected]
    assert model.model.rope_deltas is None


@pytest.mark.parametrize("mode", [{"num_beams": 2}, {"use_cache": False}], ids=str)
@pytest.mark.slow
def test_modes_with_a_cache_of_their_own(stock_checkpoints, mode):
    stock = stock_checkpoints("qwen3_vl")
    chat = Chat(stock.model, stock.processor)
    for turn in range(3):
        send_and_compare(stock, chat, [image(40, 50, turn), "And?"], **mode if turn else {})


@pytest.mark.slow
def test_media_that_a_model_cannot_combine_fail_only_their_example(stock_checkpoints):
    stock = stock_checkpoints("glm4v")
    chats = [[user(image(40, 50), video(4), "And?")], CHATS[0]]
    mixed, other = polyvlm.predict(stock.model, stock.processor, chats, **EIGHT)
    assert "fails on image and video together" in mixed.error
    assert other.text == plain_text(stock, CHATS[0])


def test_schemas_and_choices(stock):
    labels = polyvlm.predict(stock.model, stock.processor, CHATS[:2], choices=["cat", "dog"])
    assert all(label.text in ("cat", "dog") for label in labels)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    answer = Chat(stock.model, stock.processor).send("Well?", schema=schema | {"additionalProperties": False})
    assert json.loads(answer) in ({"ok": True}, {"ok": False})


def test_a_reply_ends_with_its_turn_although_the_generation_config_lacks_that_token(stock_checkpoints):
    stock = stock_checkpoints("gemma4-channel")
    model, ids = stock.load(), stock.processor.tokenizer.convert_tokens_to_ids
    model.generation_config.eos_token_id = ids("<eos>")
    chat = Chat(model, stock.processor)
    assert chat.send("Hi.", sequence_bias=[[[ids("<turn|>")], 100.0]], **EIGHT) == ""
    assert chat.finish_reason == "stop"


@pytest.mark.slow
def test_the_server(stock, tmp_path):
    openai = pytest.importorskip("openai")
    from ..serving.common import about, ask, png, serving, text

    with serving(stock.folder) as client:
        expected = plain_text(stock, [user({"type": "image", "image": polyvlm.load_image(png())}, "What is this?")])
        assert [text(client, about(png()), stream=stream, max_tokens=8) for stream in (False, True)] == [expected] * 2
        if stock.name in WITH_VIDEO:
            clip = Path(write_video(tmp_path / "a.mp4", 6, 3))
            chat = Chat(stock.model, stock.processor)
            expected = chat.send([{"type": "video", "path": clip}, "What is this?"], **EIGHT)
            assert text(client, about(clip.read_bytes(), "video"), max_tokens=8) == expected
        if "audio" not in client.engine.modalities:
            with pytest.raises(openai.BadRequestError, match="takes no audio"):
                ask(client, about(b"RIFF", "audio"))


def test_the_commands(stock_checkpoints, tmp_path, capsys):
    stock = stock_checkpoints("qwen3_vl")
    for seed in range(2):
        pil_image(90, 60, seed).save(tmp_path / f"{seed}.png")
    expected = [plain_text(stock, [user(image(90, 60, seed), "What?")]) for seed in range(2)]
    rows = [{"image": f"{seed}.png", "question": "What?", "answer": "A pattern."} for seed in range(2)]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder, short = str(stock.folder), ["--max-new-tokens", "8"]

    assert main(["chat", folder, str(tmp_path / "0.png"), "--prompt", "What?", *short]) == 0
    assert capsys.readouterr().out == f"{expected[0]}\n"
    assert main(["predict", folder, str(data), "--out", str(tmp_path / "out.jsonl"), *short]) == 0
    assert main(["eval", folder, str(data), "--out", str(tmp_path / "scored"), "--metric", "exact", *short]) == 0
    for file in (tmp_path / "out.jsonl", tmp_path / "scored/predictions.jsonl"):
        assert [line["prediction"] for line in read_lines(file)] == expected


@pytest.mark.parametrize(
    ("name", "stock_class"),
    [("llava-onevision", "LlavaOnevisionForConditionalGeneration"), ("smolvlm", "Idefics3ForConditionalGeneration")],
)
@pytest.mark.slow
def test_a_type_of_ours_in_transformers_class(checkpoints, name, stock_class):
    tiny = checkpoints(name)
    model = getattr(hf, stock_class).from_pretrained(tiny.folder)
    processor = hf.AutoProcessor.from_pretrained(tiny.folder)
    model.generation_config.eos_token_id = tiny.model.generation_config.eos_token_id
    pairs = ((model, processor), (tiny.model, tiny.processor))
    general, native = (list(polyvlm.predict(*pair, CHATS[:2], **EIGHT)) for pair in pairs)
    assert general == native
    assert not any(prediction.error for prediction in general)
    chats = [Chat(*pair) for pair in pairs]
    for content in (CHATS[0][0]["content"], "Why?"):
        assert chats[0].send(content, **EIGHT) == chats[1].send(content, **EIGHT)
