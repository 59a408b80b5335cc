"""LoRA works on each part alone."""

import pytest
import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from polyvlm import ChatCollator, InputError, lora_config
from polyvlm.utils.defaults import PARTS

from ..helpers import assert_close, without


def parts_of(tiny):
    parts = [part for part in PARTS if tiny.model.base_model.lora_targets(part)]
    assert {"language", "connector", "vision"} <= set(parts)
    return parts


def adapted(tiny, part):
    torch.manual_seed(0)
    model = tiny.load()
    return get_peft_model(model, lora_config(model, parts=(part,), r=2, init_lora_weights=False))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_every_adapter_gets_a_gradient(tiny, checkpointing):
    batch = ChatCollator(tiny.processor)(tiny.training_examples())
    for part in parts_of(tiny):
        model = adapted(tiny, part).train()
        if checkpointing:
            model.activation_checkpointing_enable(checkpointing)
        output = model(**batch)
        output.loss.backward()
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        config = model.peft_config["default"]
        adapters = len(config.target_parameters or tiny.model.base_model.lora_targets(part))
        assert len(trained) == 2 * adapters
        assert [name for name, parameter in trained.items() if parameter.grad is None or not parameter.grad.any()] == []
        # A frozen tower builds no graph.
        assert output.image_outputs.last_hidden_state.requires_grad == (part == "vision")


@pytest.mark.slow
def test_merged_and_reloaded_equal_the_adapter(tiny, tmp_path):
    batch = without(ChatCollator(tiny.processor)(tiny.training_examples()), "labels")
    for part in parts_of(tiny):
        model = adapted(tiny, part).eval()
        expected = model(**batch).logits
        assert not torch.allclose(expected, tiny.model(**batch).logits, atol=1e-3)

        model.save_pretrained(tmp_path / part)
        assert_close(PeftModel.from_pretrained(tiny.load(), tmp_path / part)(**batch).logits, expected, 1e-5)
        assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / part)(**batch).logits, expected, 1e-5)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(**batch).logits, expected)


def test_a_part_that_the_model_lacks_is_refused(tiny):
    for part in {*PARTS, "head"} - set(parts_of(tiny)):
        with pytest.raises(InputError, match="this model has the parts: language"):
            lora_config(tiny.model, parts=("language", part))
