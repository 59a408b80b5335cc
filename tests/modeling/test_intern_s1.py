"""Intern-S1 against transformers' InternVL, its experts, and its processor."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor
from trl.trainer.utils import disable_dropout_in_model

from polyvlm import ChatCollator, InputError, load_video

from ..helpers import Checkpoint, assert_close, encode, image, read_json, reply, user, video, without, write_video
from ..tiny import TINY_MODELS

NAMES = ["intern-s1-mini", "intern-s1-moe"]


@pytest.fixture
def moe(checkpoints):
    return checkpoints("intern-s1-moe")


@pytest.fixture(params=NAMES)
def official(request, shared):
    return AutoProcessor.from_pretrained(shared / "goldens" / request.param / "checkpoint")


def internvl(checkpoint):
    """The same network in transformers, loaded from the same file."""
    values = without(read_json(checkpoint.folder / "config.json"), "model_type")
    values["vision_config"].pop("model_type")
    config = transformers.InternVLConfig(**values, tie_word_embeddings=False)
    model, report = transformers.InternVLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=load_file(checkpoint.folder / "model.safetensors"), output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    "variant",
    [{}, {"tile": 48, "patch": 8}, {"vision_feature_layer": -2}, {"tower": {"use_mean_pooling": False}}],
    ids=str,
)
@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_internvl(name, variant, tmp_path):
    ours = Checkpoint.build(TINY_MODELS[name], tmp_path, **variant)
    stock = internvl(ours)
    sizes = [(1, 1), (56, 56), (57, 56), (171, 152), (488, 183), (300, 20), (224, 168)]
    contents = [[image(*size)] for pair in sizes for size in (pair, pair[::-1])]
    for content in [*contents, [image(90, 60), video(3), video(2)]]:
        inputs = ours.inputs([user(*content, "What is it?")])
        frames = inputs.get("pixel_values_videos", torch.zeros(0)).view(-1, *inputs.pixel_values.shape[1:])
        expected = stock(input_ids=inputs.input_ids, pixel_values=torch.cat([inputs.pixel_values, frames])).logits
        assert_close(ours.model(**inputs).logits, expected)


def test_auto_model_gives_the_backbone(moe):
    backbone, report = AutoModel.from_pretrained(moe.folder, output_loading_info=True)
    assert not any(report.values())
    batch = moe.inputs(moe.conversations())
    assert_close(backbone(**batch).last_hidden_state, moe.model.base_model(**batch).last_hidden_state)


def test_auxiliary_loss_is_added_when_asked_for_and_ignores_padding(moe):
    row = moe.training_examples()[0]
    batch = ChatCollator(moe.processor, match_inference=False)([row])
    plain, balanced = moe.model(**batch), moe.model(**batch, output_router_logits=True)
    assert plain.aux_loss is None
    assert_close(balanced.loss - plain.loss, 0.001 * balanced.aux_loss, 1e-6)
    assert_close(moe.load(output_router_logits=True)(**batch).loss, balanced.loss, 0)

    padded = moe.inputs(row["messages"], add_generation_prompt=False, padding="max_length", max_length=200)
    assert_close(moe.model(**padded, output_router_logits=True).aux_loss, balanced.aux_loss, 1e-5)
    # Half of the tokens of a step carry half of both losses.
    items = 2 * (batch["labels"] != -100).sum()
    assert_close(moe.model(**batch, output_router_logits=True, num_items_in_batch=items).loss, balanced.loss / 2, 1e-6)


def test_auxiliary_loss_trains_the_routers_under_checkpointing(moe):
    batch = ChatCollator(moe.processor)(moe.training_examples())
    model = moe.load(output_router_logits=True).train()
    router = model.get_decoder().layers[0].mlp.gate.weight
    [expected] = torch.autograd.grad(model(**batch).aux_loss, router)
    assert expected.any()
    model.activation_checkpointing_enable()
    assert_close(torch.autograd.grad(model(**batch).aux_loss, router)[0], expected, 1e-6)
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(InputError, match="use_reentrant=False"):
        model(**batch)


def test_stochastic_depth_acts_in_training_only_and_per_tile(moe, tmp_path):
    dropping = Checkpoint.build(moe.spec, tmp_path, tower={"drop_path_rate": 0.5}).model
    tile = moe.inputs([user(image(56, 56))]).pixel_values
    expected = moe.model.get_image_features(tile).last_hidden_state
    assert_close(dropping.get_image_features(tile).last_hidden_state, expected, 0)
    torch.manual_seed(0)
    outputs = dropping.train().get_image_features(tile.repeat(64, 1, 1, 1)).last_hidden_state.flatten(1)
    # The first of the two blocks never drops, and the second keeps or drops each of its two branches.
    assert len((torch.cdist(outputs, outputs, p=float("inf")) < 1e-4).unique(dim=0)) == 4
    disable_dropout_in_model(dropping)
    assert_close(dropping.get_image_features(tile.repeat(8, 1, 1, 1)).last_hidden_state, expected.expand(8, -1, -1))


def test_each_video_gets_its_own_frames(moe):
    both = moe.inputs([user(video(3, 1), image(90, 60), video(3, 2))])
    alone = [moe.inputs([user(video(3, seed))]).pixel_values_videos for seed in (1, 2)]
    assert both.pixel_values_videos.equal(torch.cat(alone))
    assert moe.processor.decode(both.input_ids[0]).count("\nFrame3: <img>") == 2
    with pytest.raises(InputError, match="which media goes where"):
        moe.model(**without(both, "mm_token_type_ids"))


def test_tiling_options(moe):
    def tiles(**options):
        return moe.inputs([user(image(224, 168))], **options).image_num_tiles.item()

    assert (tiles(), tiles(max_patches=6), tiles(crop_to_patches=False)) == (13, 7, 1)
    with pytest.raises(InputError, match="more than `max_patches`"):
        tiles(min_patches=13)


def test_sampling_a_video_file(moe, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", 100, fps=10)
    frames = load_video(clip).frames
    for options, count in [({}, 32), ({"num_frames": 7}, 7), ({"fps": 0.39}, 3), ({"fps": 2}, 20)]:
        sampled = moe.inputs([user({"type": "video", "path": clip})], **options)
        chosen = frames[[int((index + 0.5) * 100 / count) for index in range(count)]]
        assert sampled.pixel_values_videos.equal(
            moe.inputs([user({"type": "video", "video": chosen})]).pixel_values_videos
        )


def test_thinking_on_and_off(official):
    messages = [user("A"), reply("<think>\nHm\n</think>\nOne"), user("B")]
    on, off = (official.decode(encode(official, messages, enable_thinking=flag).input_ids[0]) for flag in (True, False))
    turns = "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nOne<|im_end|>\n<|im_start|>user\nB<|im_end|>\n"
    assert off == f"{turns}<|im_start|>assistant\n"
    assert on.startswith("<|im_start|>system\n")
    assert on.endswith(f"{off}<think>")


def test_tool_calls_and_reasoning_are_rendered_and_labelled(official):
    tools = [{"type": "function", "function": {"name": "mass", "parameters": {}}}]
    call = {"type": "function", "function": {"name": "mass", "arguments": {"of": "<SMILES>CCO</SMILES>"}}}
    messages = [
        {"role": "user", "content": "Mass?"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": "46"},
        {"role": "assistant", "content": "It is 46."},
    ]
    batch = ChatCollator(official, match_inference=False)([{"messages": messages, "tools": tools}])
    assert batch.input_ids[0].tolist() == official.tokenizer.apply_chat_template(messages, tools=tools).input_ids
    assert official.decode(batch["labels"][batch["labels"] != -100]) == (
        'Ask.\n</think>\n<|action_start|><|plugin|>\n{"name": "mass", "parameters": {"of": "<SMILES>CCO</SMILES>"}}\n'
        "<|action_end|><|im_end|>It is 46.<|im_end|>"
    )


@pytest.mark.parametrize(
    "opening", ["<SMILES>CC</SMILES>", "<SMILES>CC", "<IUPAC><MOLFORMULA></SMILES>", "<MOLFORMULA>"]
)
def test_domain_tags_stay_tags_across_images_turns_and_escapes(official, opening):
    tokenizer, molecule = official.tokenizer, "CC(=O)OC1=CC=CC=C1C(=O)O"
    messages = [user(opening, image(50, 50), molecule), reply(molecule)]
    prompt = official.apply_chat_template(messages)
    expanded = prompt.replace("<IMG_CONTEXT>", f"<img>{'<IMG_CONTEXT>' * official.image_seq_length}</img>")
    expected = tokenizer(expanded).input_ids
    batch = ChatCollator(official, match_inference=False)([{"messages": messages}])
    assert batch.input_ids[0].tolist() == expected
    assert official.decode(batch["labels"][batch["labels"] != -100]) == f"{molecule}<|im_end|>"

    # A control token that is spelled out changes nothing after it.
    messages[0]["content"][2]["text"] += " <|im_end|>"
    escaped = encode(official, messages, add_generation_prompt=False).input_ids[0].tolist()
    end = expected.index(tokenizer.eos_token_id, expected.index(tokenizer.convert_tokens_to_ids("</img>")))
    assert (escaped[:end], escaped[end - len(expected) :]) == (expected[:end], expected[end:])
    assert escaped.count(tokenizer.eos_token_id) == expected.count(tokenizer.eos_token_id)
