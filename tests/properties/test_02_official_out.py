"""What is saved has the official names and keys, and reloads to the same model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from polyvlm import InputError
from polyvlm.loading.load import load_processor

from ..helpers import assert_close, encode, read_json, tensors_in
from ..tiny.base import randomize
from .test_01_official_in import GOLDENS

SKIPPED = ("talker.", "token2wav.", "mtp.")  # Speech output and draft stages.


@pytest.mark.parametrize("golden", GOLDENS)
def test_golden_is_saved_as_it_was(golden, shared, tmp_path):
    source = shared / "goldens" / golden / "checkpoint"
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(tmp_path)
    kept = {name: value for name, value in tensors_in(source).items() if not name.startswith(SKIPPED)}
    torch.testing.assert_close(tensors_in(tmp_path), kept, atol=0, rtol=0)
    assert read_json(tmp_path / "config.json") == read_json(source / "config.json") | {"torch_dtype": "bfloat16"}


def test_saved_model_and_processor_reload(tiny, tmp_path):
    tiny.load().save_pretrained(tmp_path)
    tiny.processor.save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tensors_in(tmp_path).keys() == tensors_in(tiny.folder).keys()
    assert read_json(tmp_path / "config.json") == read_json(tiny.folder / "config.json") | {"torch_dtype": "float32"}
    reloaded = model(**encode(load_processor(str(tmp_path)), tiny.conversations())).logits
    assert torch.equal(reloaded, tiny.model(**tiny.inputs(tiny.conversations())).logits)


def test_changes_to_the_config_are_saved(tiny, tmp_path):
    model = tiny.load()
    size = model.config.get_text_config().vocab_size + 5
    if tiny.spec.routes_by_ids:
        with pytest.raises(InputError, match="cannot be resized"):
            model.resize_token_embeddings(size)
        size, model.config.routed_scaling_factor = size - 5, 3.0
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(tmp_path)
    inputs = tiny.inputs(tiny.conversations()[0])
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(**inputs).logits
    assert logits.shape[-1] == size
    assert torch.equal(logits, model(**inputs).logits)


def test_load_state_dict_takes_the_saved_names_in_any_shards(tiny):
    model, stored = randomize(tiny.load(), seed=1), list(tensors_in(tiny.folder).items())
    for shard in (stored[::2], stored[1::2]):
        report = model.load_state_dict(dict(shard), strict=False)
        assert report.missing_keys
        assert not report.unexpected_keys
    assert_close(model.state_dict(), tiny.model.state_dict(), 0)
    assert set(model.load_state_dict(dict(stored), strict=False).missing_keys) == set(model.all_tied_weights_keys)
