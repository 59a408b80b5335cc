"""Training in Python starts from the adapter that `polyvlm.load` has loaded, and saves what was trained."""

import math

import pytest
import torch
import trl
from peft import LoraConfig, PeftModel, get_peft_model

import polyvlm
from polyvlm import InputError, lora_config
from polyvlm.loading.load import load_model
from polyvlm.processors.core.task import Task

from ..helpers import assert_close, encode, image, tensors_in, user
from .test_trl_trainers import GROUPS, QUIET, REPLIES, alternating

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to modify", "ignore:Already found a `peft_config`")

TASK = Task(system="Be brief.")


def save_adapter(tiny, folder, parts="language", **options):
    model = tiny.load()
    torch.manual_seed(0)
    get_peft_model(model, lora_config(model, parts, r=2, init_lora_weights=False, **options)).save_pretrained(folder)
    tiny.processor.with_task(TASK).save_pretrained(folder)
    return folder


@pytest.fixture
def tuned(onevision, tmp_path):
    return save_adapter(onevision, tmp_path / "tuned")


@torch.no_grad()
def logits(model, processor):
    return model.eval()(**encode(processor, [user(image(40, 30), "What?")])).logits


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}])
@pytest.mark.parametrize("parts", ["language", "connector"])
def test_get_peft_model_continues_the_adapter(onevision, parts, options, tmp_path):
    model, processor = polyvlm.load(save_adapter(onevision, tmp_path / "tuned", **options), dtype="float32")
    before = logits(model, processor)
    model = get_peft_model(model, lora_config(model, parts))
    assert_close(logits(model, processor), before, 1e-5)

    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert any("language_model" in name for name in trained)
    assert any("projector" in name for name in trained) == (parts == "connector")
    for weight in trained.values():
        weight.data += 0.01
    after = logits(model, processor)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(PeftModel.from_pretrained(onevision.load(), tmp_path / "adapter"), processor), after)
    for name in ("adapter", "merged"):
        assert_close(logits(load_model(str(tmp_path / name)), processor), after)


@pytest.mark.parametrize(
    "config",
    [
        lambda model: lora_config(model, r=8),
        lambda model: lora_config(model, lora_alpha=1),
        lambda _: LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"]),
    ],
    ids=["rank", "alpha", "fewer layers"],
)
def test_a_config_that_would_reset_the_adapter_is_refused(tuned, config):
    model, _ = polyvlm.load(tuned)
    with pytest.raises(InputError, match=r"would reset.*is_trainable=True"):
        get_peft_model(model, config(model))


def test_an_adapter_on_fused_experts_names_the_way_to_continue(checkpoints, tmp_path):
    model, _ = polyvlm.load(save_adapter(checkpoints("intern-s1-moe"), tmp_path, ["language", "experts"]))
    for parts in ("language", "experts"):
        with pytest.raises(InputError, match="is_trainable=True"):
            lora_config(model, parts)


def test_a_deleted_adapter_does_not_return(onevision, tuned):
    model, processor = polyvlm.load(tuned, dtype="float32")
    model.delete_adapter("default")
    model = get_peft_model(model, lora_config(model))
    assert_close(logits(model, processor), logits(onevision.model, processor))


def trainer_of(method, model, folder, **arguments):
    rows, settings = (
        [{"prompt": "What?"} | REPLIES],
        QUIET | {"save_strategy": "steps", "bf16": arguments.pop("bf16", False)},
    )
    if method == "dpo":
        return polyvlm.DPOTrainer(model, args=trl.DPOConfig(folder, **settings), train_dataset=rows, **arguments)
    return polyvlm.GRPOTrainer(
        model, alternating, trl.GRPOConfig(folder, beta=0.1, **GROUPS, **settings), rows, **arguments
    )


@pytest.mark.slow
@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_the_trainers_train_the_adapter_against_itself(tuned, method, with_config, tmp_path):
    model, processor = polyvlm.load(tuned, dtype="float32")
    before = logits(model, processor)
    trainer = trainer_of(method, model, tmp_path, peft_config=lora_config(model) if with_config else None)
    assert_close(logits(trainer.model, processor), before, 1e-5)
    trainer.train()
    name, expected = ("loss", math.log(2)) if method == "dpo" else ("kl", 0)
    assert trainer.state.log_history[0].get(name, trainer.state.log_history[0].get("train_loss")) == pytest.approx(
        expected, abs=1e-5
    )
    saved, saved_processor = polyvlm.load(tmp_path / "checkpoint-1", dtype="float32")
    assert saved_processor.task == TASK
    assert_close(logits(saved, processor), logits(trainer.model, processor))
    assert (logits(saved, processor) - before).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_quantized_model_holds_its_adapter_in_float32(onevision, tuned, method, tmp_path):
    def quantized():
        return polyvlm.load(onevision.folder, quantize="4bit", dtype="bfloat16")[0]

    trainer = trainer_of(method, PeftModel.from_pretrained(quantized(), tuned, is_trainable=True), tmp_path, bf16=True)
    trainer.save_model(tmp_path / "same")
    assert_close(tensors_in(tmp_path / "same"), tensors_in(tuned), 0)
    trainer_of(method, model := quantized(), tmp_path, bf16=True, peft_config=lora_config(model)).train()
    assert {weight.dtype for weight in tensors_in(tmp_path / "checkpoint-1").values()} == {torch.float32}
