"""SmolVLM beside transformers' Idefics3 classes, on tiny models and on the released weights."""

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from sklearn.datasets import load_sample_image
from transformers import AutoModelForCausalLM, AutoProcessor

import polyvlm
from polyvlm import Chat, ChatCollator, InputError
from polyvlm.cli.main import main

from ..helpers import GREEDY, Checkpoint, assert_close, encode, image, pil_image, reply, user, video
from ..tiny.smolvlm import HUB_ID
from ..training.runs import chat, train, write_examples

PADDED = {"processor_kwargs": {"padding": True, "padding_side": "left"}}
CHATS = [
    [user(image(90, 60), "What?")],
    [user("Hello")],
    [user("Compare", image(20, 70, 1), image(1, 1, 2)), reply("Alike."), user(image(300, 20, 3), "And?")],
]


@pytest.fixture
def smol(checkpoints):
    return checkpoints("smolvlm")


def stock_pair(source):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(source)


@torch.no_grad()
def assert_same(ours, stock, chats, tolerance=1e-4, **options):
    """Ids and logits. Returns both processors' outputs."""
    kwargs = {"processor_kwargs": PADDED["processor_kwargs"] | options}
    mine, theirs = encode(ours[1], chats, **kwargs), encode(stock[1], chats, **kwargs)
    assert mine.input_ids.equal(theirs.input_ids)
    positions, real = (mine.attention_mask.cumsum(1) - 1).clamp(min=0), mine.attention_mask == 1
    assert_close(ours[0](**mine).logits[real], stock[0](**theirs, position_ids=positions).logits[real], tolerance)
    return mine, theirs


@pytest.mark.parametrize("version", ["smolvlm", "smolvlm2"])
def test_the_other_auto_classes_still_give_transformers_own(checkpoints, version):
    smol = checkpoints(version)
    for name in ("AutoConfig", "AutoProcessor", "AutoModel", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"):
        assert type(getattr(transformers, name).from_pretrained(smol.folder)).__module__.startswith("transformers.")
    config = transformers.AutoConfig.from_pretrained(smol.folder)
    for part in (smol.model, smol.model.config, AutoModelForCausalLM.from_config(config), *polyvlm.load(smol.folder)):
        assert type(part).__module__.startswith("polyvlm.")
    assert type(config) is smol.model.config.stock_class


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 72}}], ids=str)
def test_ids_logits_and_replies_equal_the_stock_classes(smol, options):
    stock = stock_pair(smol.folder)
    mine, theirs = assert_same((smol.model, smol.processor), stock, CHATS, **options)
    expected = stock[0].generate(**theirs, **GREEDY)
    with_types = encode(
        stock[1], CHATS, processor_kwargs=PADDED["processor_kwargs"] | options | {"return_mm_token_type_ids": True}
    )
    for inputs in (mine, theirs, with_types):
        assert smol.model.generate(**inputs, **GREEDY).equal(expected)
        assert_close(smol.model(**inputs).logits, smol.model(**mine).logits)


@pytest.mark.parametrize("side", [26, 28])
def test_positions_round_as_in_the_stock_class(smol, side, tmp_path):
    """Idefics3 8B has 26 patches to a side, where float32 puts some on the neighbouring position."""
    other = Checkpoint.build(smol.spec, tmp_path, tile=2 * side, patch=2)
    assert_same((other.model, other.processor), stock_pair(tmp_path), CHATS[:1])


def test_gradients_equal_the_stock_class(smol):
    (stock, processor), model = stock_pair(smol.folder), smol.load()
    messages = [*CHATS[2], reply("the end")]
    batch = ChatCollator(smol.processor, match_inference=True)([{"messages": messages}])
    theirs = encode(processor, messages, add_generation_prompt=False)
    assert batch.input_ids.equal(theirs.input_ids)
    model(**batch).loss.backward()
    stock(**theirs, labels=batch.labels).loss.backward()
    assert_close(*({name: weight.grad for name, weight in own.named_parameters()} for own in (model, stock)), 1e-5)


def test_a_video_is_its_frames_as_whole_images(smol):
    clip = video(3)
    frames = [{"type": "image", "image": frame, "do_image_splitting": False} for frame in clip["video"]]
    moving, still = smol.inputs([user(clip, "What?")]), smol.inputs([user(*frames, "What?")])
    assert moving.input_ids.equal(still.input_ids)
    assert_close(smol.model(**moving).logits, smol.model(**still).logits)
    messages = [user(clip, image(30, 30))]
    prompt = smol.processor.apply_chat_template(messages, add_generation_prompt=True)
    direct = smol.processor(text=prompt, images=pil_image(30, 30), videos=[clip["video"]], return_tensors="pt")
    torch.testing.assert_close(dict(direct), dict(smol.inputs(messages)))


def test_chat_and_the_collator_take_the_stock_processor(smol):
    stock, content = AutoProcessor.from_pretrained(smol.folder), [video(2), image(40, 30), "What?"]
    assert Chat(smol.model, stock).send(content, **GREEDY) == Chat(smol.model, smol.processor).send(content, **GREEDY)
    examples = smol.training_examples()
    torch.testing.assert_close(dict(ChatCollator(stock)(examples)), dict(ChatCollator(smol.processor)(examples)))


def test_the_space_before_a_reply_is_not_part_of_it(smol):
    words = {"sequence_bias": [[smol.processor.tokenizer.encode(" the"), 100.0]], "max_new_tokens": 2}
    assert Chat(smol.model, smol.processor).send("Hi", **words) == "the the"
    assert "".join(Chat(smol.model, smol.processor).stream("Hi", **words)) == "the the"


def test_an_adapter_moves_to_and_from_the_stock_class(smol, tmp_path):
    stock, processor = stock_pair(smol.folder)
    tuned = get_peft_model(stock, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "theirs")
    assert_same(polyvlm.load(tmp_path / "theirs"), (tuned, processor), CHATS)
    model = smol.load()
    config = polyvlm.lora_config(model, ["language", "vision", "connector"], init_lora_weights=False)
    model = get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path / "ours")
    theirs = PeftModel.from_pretrained(stock_pair(smol.folder)[0], tmp_path / "ours")
    assert_same((model, smol.processor), (theirs, processor), CHATS)


def test_a_run_and_its_export_keep_the_tiling_that_was_trained(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pil_image(50, 40).save("a.png")
    write_examples("examples.jsonl", [chat("<image>What?", images=["a.png"])])
    options = '--processor-kwargs {"do_image_splitting":false,"max_image_size":{"longest_edge":16}}'
    assert train(smol.folder, "run", options) == main(["export", "run", "out", "--no-check"]) == 0
    mine, _ = assert_same(polyvlm.load("run"), stock_pair("out"), CHATS[:1])
    assert (mine.pixel_values.shape, mine.mm_token_type_ids.sum()) == ((1, 3, 16, 16), 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"do_image_splitting": "no"}, "True or False"),
        ({"size": 512}, "longest_edge"),
        ({"max_image_size": {"longest_edge": 20}}, "a multiple of 8"),
        ({"max_image_size": {"longest_edge": 8000}}, "at most 4096"),
    ],
)
def test_bad_options(smol, options, cause):
    with pytest.raises(InputError, match=cause):
        smol.inputs(CHATS[0], **options)


@pytest.fixture(scope="module")
def released():
    return polyvlm.load(HUB_ID, dtype="float32"), stock_pair(HUB_ID)


def photo(name, *size):
    return {"type": "image", "image": polyvlm.load_image(load_sample_image(f"{name}.jpg")).resize(size or (640, 427))}


@pytest.mark.demo
def test_the_released_processors_agree_at_many_sizes(released):
    (_, ours), (_, stock) = released
    for size in [(640, 427), (427, 640), (1, 1), (33, 31), (512, 512), (513, 511), (3000, 90), (17, 900), (4200, 2800)]:
        for options in ({}, {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}):
            messages = [user("See", photo("china", *size), "What is it?")]
            mine, theirs = (encode(processor, messages, processor_kwargs=options) for processor in (ours, stock))
            assert mine.input_ids.equal(theirs.input_ids)
            assert mine.pixel_values.equal(theirs.pixel_values[0])


@pytest.mark.demo
def test_the_released_model_agrees_and_answers(released):
    ours, stock = released
    assert_same(ours, stock, [[user(photo("china", 900, 200), "What is this?")]], 1e-3)
    chats = [
        [user(photo("flower"), "What colour is the flower?")],
        [user("What is the capital of France?")],
        [user(photo("flower", 90, 300), photo("china", 2500, 1700), "What is in the second image?")],
    ]
    mine, theirs = assert_same(ours, stock, chats, 1e-3, do_image_splitting=False)
    together = ours[0].generate(**mine, max_new_tokens=12)
    assert together.equal(stock[0].generate(**theirs, max_new_tokens=12))
    replies = ours[1].batch_decode(together[:, mine.input_ids.shape[1] :], skip_special_tokens=True)
    for messages, text in zip(chats, replies, strict=True):
        assert Chat(*ours, do_image_splitting=False).send(messages[0]["content"], max_new_tokens=12) == text[1:]
    assert ("orange" in replies[0].lower(), "Paris" in replies[1]) == (True, True), replies
