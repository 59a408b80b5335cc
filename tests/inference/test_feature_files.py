"""The cache of features on disk: what it shares, what it keeps apart, and its bound."""

import pytest
import torch
from peft import get_peft_model
from transformers.modeling_outputs import BaseModelOutputWithPooling

from polyvlm import InputError, lora_config
from polyvlm.cli.main import main
from polyvlm.inference.feature_cache import FeatureCache
from polyvlm.inference.feature_files import SIZE_VARIABLE, FeatureFiles
from polyvlm.modeling.backends.features import ItemFeatures
from polyvlm.modeling.backends.native import NativeBackend
from polyvlm.modeling.smolvlm.vision import SmolVLMTower

from ..helpers import assert_close, count_calls, image, pil_image, read_json, user
from ..training.runs import chat, train, write_examples

ENTRY = ItemFeatures.of({"image": BaseModelOutputWithPooling(pooler_output=[torch.ones(2**15)])})


def features_and_calls(model, processor, folder):
    """What a new command gets for one image, and how often it runs the tower for that."""
    cache = FeatureCache(model, processor, files=FeatureFiles(folder, 2**30))
    calls = count_calls(cache.backend.tower("image"))
    _, inputs = cache.replace_media([processor.encode_conversation([user(image(40, 30), "?")])])
    return inputs["mm_encoder_outputs"]["image"].pooler_output, len(calls)


def test_an_adapter_of_the_decoder_reads_the_features_of_its_base(tiny, tmp_path):
    expected, first = features_and_calls(tiny.load(), tiny.processor, tmp_path)
    model = tiny.load()
    model = get_peft_model(model, lora_config(model, "language", init_lora_weights=False))
    actual, second = features_and_calls(model, tiny.processor, tmp_path)
    assert (bool(first), second) == (True, 0)
    assert_close(actual, expected, 0)


def with_vision_adapter(model):
    return get_peft_model(model, lora_config(model, "vision", init_lora_weights=False))


def with_one_other_weight(model):
    next(model.model.image_newline.parameters()).data[3] += 1
    return model


def with_other_config(model):
    model.config.vision_config.layer_norm_eps *= 2
    return model


@pytest.mark.parametrize(
    "change", [with_vision_adapter, with_one_other_weight, with_other_config, torch.nn.Module.half]
)
def test_another_encoder_shares_nothing(onevision, tmp_path, change):
    features_and_calls(onevision.load(), onevision.processor, tmp_path)
    assert features_and_calls(change(onevision.load()), onevision.processor, tmp_path)[1] == 1


def test_a_disabled_adapter_is_another_encoder(onevision, tmp_path):
    model = with_vision_adapter(onevision.load())
    features_and_calls(model, onevision.processor, tmp_path)
    with model.disable_adapter():
        assert features_and_calls(model, onevision.processor, tmp_path)[1] == 1


def test_a_damaged_file_or_a_missing_folder_is_a_miss(onevision, tmp_path):
    expected, _ = features_and_calls(onevision.load(), onevision.processor, tmp_path)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    for folder, calls in ((tmp_path, 1), (tmp_path, 0), (tmp_path / "gone", 1)):
        assert_close(features_and_calls(onevision.load(), onevision.processor, folder), (expected, calls), 0)


def test_a_full_cache_evicts_the_oldest_but_nothing_that_this_command_used(tmp_path):
    budget = int(3.5 * ENTRY.nbytes)
    earlier = FeatureFiles(tmp_path, budget)
    for name in "abcd":
        earlier.write(name, ENTRY)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "b", "c"]

    files = FeatureFiles(tmp_path, budget)
    assert files.read("a")
    files.write("e", ENTRY)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "e"]
    for name in "fg":
        files.write(name, ENTRY)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "e", "f"]


def test_the_default_is_private_and_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    assert FeatureFiles.default() is None
    monkeypatch.delenv(SIZE_VARIABLE)
    files = FeatureFiles.default()
    assert (files.budget, files.folder.stat().st_mode & 0o777, tmp_path in files.folder.parents) == (2**32, 0o700, True)
    monkeypatch.setenv(SIZE_VARIABLE, "much")
    with pytest.raises(InputError, match="Give a number of GiB"):
        FeatureFiles.default()


def test_the_commands_encode_each_image_once(checkpoints, tmp_path, monkeypatch):
    """Training scores its checkpoint, `eval` runs two models, and then a second run trains on the same images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FeatureFiles, "default", lambda: FeatureFiles(tmp_path, 2**30))
    encode, items = NativeBackend.encode, []
    monkeypatch.setattr(NativeBackend, "encode", lambda self, new: items.extend(new) or encode(self, new))
    for seed in range(3):
        pil_image(30, 30, seed).save(f"{seed}.png")
    write_examples("examples.jsonl", [chat("<image>?", images=[f"{seed}.png"]) for seed in range(3)])
    model = checkpoints("smolvlm").folder
    assert train(model, "first", "--eval-split 0.3") == 0
    assert len(items) == 3

    monkeypatch.setattr(SmolVLMTower, "forward", None)
    assert main(["eval", "first", "examples.jsonl", "--out", "scores", "--max-new-tokens", "2"]) == 0
    assert read_json(tmp_path / "scores/scores.json")["examples"] == 3
    assert train(model, "second", "--seed 1") == 0
