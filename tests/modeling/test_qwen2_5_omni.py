"""Qwen2.5-Omni's model against transformers' thinker, and the checkpoints that it reads."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.qwen2_5_omni.processing_qwen2_5_omni import Qwen2_5OmniProcessor as StockProcessor

from polyvlm import InputError

from ..helpers import GREEDY, assert_close, encode, image, read_json, reply, tensors_in, user, video, without
from ..tiny.qwen2_5_omni import audio_part, samples

SMALL = {"min_pixels": 56 * 56, "max_pixels": 84 * 84}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def omni(checkpoints):
    return checkpoints("qwen2.5-omni")


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "goldens/qwen2.5-omni/checkpoint"


@pytest.fixture(scope="module")
def ours(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def stock(folder):
    model = transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    return model, StockProcessor.from_pretrained(folder)


def with_audio(frames, seconds):
    return video(frames) | {"audio_track": samples(seconds, 1)}


def stock_inputs(processor, parts, fps):
    """What transformers' processor and model need for the same message."""
    found = {kind: [part[kind] for part in parts if part["type"] == kind] or None for kind in ("image", "video")}
    clips, owners, seen = [], [], 0
    for part in parts:
        if "audio" in part or "audio_track" in part:
            clips.append(part.get("audio", part.get("audio_track")))
            owners.append(seen if part["type"] == "video" else None)
        seen += part["type"] == "video"
    woven = any(owner is not None for owner in owners)
    messages = [user(*({"type": part["type"]} for part in parts), "What?")]
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=found["image"],
        videos=found["video"],
        audio=clips or None,
        videos_kwargs={"fps": fps, "size": {"shortest_edge": 56 * 56, "longest_edge": 84 * 84}},
        return_tensors="pt",
        **({"load_audio_from_video": True, "audio_from_video_indices": owners} if woven else {}),
    )
    return {**inputs, "use_audio_in_video": woven}


def gradients(model, inputs):
    """The logits, and the gradients of the loss on the prompt's end under the names that the tensors have on disk."""
    model.zero_grad()
    logits = model(**inputs).logits
    torch.nn.functional.cross_entropy(logits[0, -6:-1], inputs["input_ids"][0, -5:]).backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return logits, {
        name.removeprefix("thinker."): grad for name, grad in revert_weight_conversion(model, found).items()
    }


SWEEP = {
    **{f"picture {size}": ([image(*size)], 2) for size in [(3, 3), (112, 112), (140, 113), (171, 252), (488, 33)]},
    **{f"{count} frames at {fps}": ([video(count)], fps) for count, fps in [(2, 2), (3, 1), (6, 0.3), (7, 29.97)]},
    **{f"sound of {seconds} s": ([audio_part(seconds)], 2) for seconds in (0.021, 0.5, 1.99, 2, 2.001, 2.03, 4, 5.37)},
    **{
        f"{count} frames at {fps} with {seconds} s": ([with_audio(count, seconds)], fps)
        for count, fps, seconds in [
            (4, 2, 2),
            (9, 2, 4.5),
            (8, 2, 2.1),
            (10, 2, 0.5),
            (2, 2, 5),
            (6, 0.4, 12),
            (9, 5, 2),
        ]
    },
    "a mix": ([audio_part(2.5), image(90, 60), video(4), audio_part(0.4, 2), image(60, 150)], 3),
    "two videos with sound": ([with_audio(4, 2.2), image(90, 60), with_audio(6, 1)], 2),
}


@pytest.mark.parametrize("case", SWEEP)
def test_logits_gradients_and_generation_equal_the_stock_thinker(ours, stock, case):
    parts, fps = SWEEP[case]
    options = SMALL | {"fps": fps, "use_audio_in_video": True}
    inputs = encode(ours[1], [user(*(part | options if "video" in part else part for part in parts), "What?")])
    reference = stock_inputs(stock[1], parts, fps)
    assert torch.equal(inputs.input_ids, reference["input_ids"])

    (logits, grads), (expected_logits, expected_grads) = gradients(ours[0], inputs), gradients(stock[0], reference)
    assert_close(logits, expected_logits)
    assert_close(grads, expected_grads)
    assert_close(ours[0](**reference).logits, expected_logits)
    steps = ours[0].generate(**inputs, **GREEDY, **WITH_LOGITS).logits
    assert_close(steps, stock[0].generate(**reference, **GREEDY, **WITH_LOGITS).logits)


def test_the_talker_is_not_allocated_and_generation_has_an_end(ours, folder):
    model, processor = ours
    tensors = tensors_in(folder)
    thinker = sum(value.numel() for name, value in tensors.items() if name.startswith("thinker."))
    assert model.num_parameters() == thinker < sum(value.numel() for value in tensors.values())
    assert "eos_token_id" not in read_json(folder / "generation_config.json")
    end = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    inputs = encode(processor, [user(audio_part(0.2))])
    output = model.generate(**inputs, max_new_tokens=5, sequence_bias=[[[end], 100.0]])
    assert output[0, inputs.input_ids.shape[1] :].tolist() == [end]
    assert type(processor).__module__.startswith("polyvlm.")


@pytest.mark.parametrize("names", ["official", "transformers 4", "transformers 5"])
def test_checkpoints_of_the_thinker_alone(names, ours, stock, folder, tmp_path):
    shutil.copytree(
        folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*", "config.json")
    )
    tmp_path.chmod(0o700)
    official = {name: value for name, value in tensors_in(folder).items() if "thinker." in name}
    tensors = {
        "official": official,
        "transformers 4": {name.removeprefix("thinker."): value for name, value in official.items()},
        "transformers 5": stock[0].state_dict(),
    }
    save_file(tensors[names], tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(read_json(folder / "config.json")["thinker_config"]))

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    inputs = encode(AutoProcessor.from_pretrained(tmp_path), [user(image(90, 60), audio_part(0.5))])
    expected = ours[0](**inputs).logits
    assert torch.equal(model(**inputs).logits, expected)
    backbone = AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(model.lm_head(backbone(**inputs).last_hidden_state), expected)

    model.save_pretrained(tmp_path / "saved")
    reloaded = type(stock[0]).from_pretrained(tmp_path / "saved")
    assert_close(reloaded.state_dict(), stock[0].state_dict(), 0)


def test_transformers_reads_what_was_saved(ours, stock, tmp_path):
    for part in ours:
        part.save_pretrained(tmp_path)
    model, processor = (type(part).from_pretrained(tmp_path) for part in stock)
    parts = [audio_part(0.7), image(90, 60)]
    expected = ours[0](**encode(ours[1], [user(*parts, "What?")])).logits
    assert_close(model(**stock_inputs(processor, parts, 2)).logits, expected)


def test_only_the_audio_changes_and_so_do_the_logits(omni):
    tracks = [video(4) | SMALL | {"audio_track": samples(2, seed)} for seed in (1, 2)]
    first, second = (omni.inputs([user(part)], use_audio_in_video=True) for part in tracks)
    assert_close(without(first, "input_features"), without(second, "input_features"), 0)
    assert (omni.model(**first).logits - omni.model(**second).logits)[0, -1].abs().max() > 1e-3


def test_beams_with_two_clips_have_the_scores_of_their_own_prompt(omni):
    inputs = omni.inputs([user(audio_part(0.4, 1), "or", audio_part(1.1, 2))])
    beams = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "max_new_tokens": 3}
    output = omni.model.generate(**inputs, **beams, return_dict_in_generate=True, output_scores=True)
    types = torch.nn.functional.pad(inputs.mm_token_type_ids, (0, 3))
    for ids, score in zip(output.sequences[:, None], output.sequences_scores, strict=True):
        logits = omni.model(**without(inputs, "attention_mask") | {"input_ids": ids, "mm_token_type_ids": types}).logits
        assert_close(logits[0, -4:-1].log_softmax(-1).gather(1, ids[:, -3:].T).sum(), score)


def test_a_second_turn_after_another_conversation(omni):
    first = [user(with_audio(8, 2.1) | SMALL, "What?")]
    options = {"use_audio_in_video": True}
    cache = omni.model(**omni.inputs(first, **options), use_cache=True).cache
    omni.model.generate(**omni.inputs([user(image(200, 30))]), **GREEDY)
    second = omni.inputs([*first, reply("That."), user(audio_part(0.3), image(60, 90), "And?")], **options)
    continued = omni.model.generate(**second, cache=cache, **GREEDY, **WITH_LOGITS)
    assert_close(continued.logits, omni.model.generate(**second, **GREEDY, **WITH_LOGITS).logits)


def test_inputs_that_would_give_wrong_positions_are_refused(omni):
    inputs = omni.inputs([user(video(4) | SMALL)])
    with pytest.raises(InputError, match="without its times"):
        omni.model(**without(inputs, "video_patch_times"))
    with pytest.raises(InputError, match="three axes"):
        omni.model(**inputs, position_ids=torch.arange(inputs.input_ids.shape[1])[None])
