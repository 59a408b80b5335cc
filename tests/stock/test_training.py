"""Training transformers' own classes: the command, `ChatCollator`, `lora_config`, DPO and GRPO."""

import math
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
import trl
from peft import get_peft_model

import polyvlm
from polyvlm import ChatCollator, InputError, lora_config
from polyvlm.cli.main import main
from polyvlm.modeling.backends import checks
from polyvlm.training.feature_cache import ItemCollator, TrainingCache

from ..helpers import assert_close, count_calls, image, pil_image, read_json, reply, tensors_in, user, video
from ..training.runs import assert_same_weights, chat, interrupt, launch_two, train, write_examples
from ..training.test_trl_trainers import GROUPS, QUIET, REPLIES, alternating, record_passes
from .tiny import WITH_VIDEO, StockCheckpoint

TYPES = ("qwen3_vl", "qwen3_5", "gemma3", "gemma4", "internvl", "minicpmv4_6")
ANSWERS = ("cat", "dog", "owl", "eel")
each_type = pytest.mark.parametrize("stock", TYPES, indirect=True)


@pytest.fixture(autouse=True)
def _examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        pil_image(64, 64, seed).save(f"{seed}.png")
    rows = [chat("<image>What?", answer, images=[f"{seed}.png"]) for seed, answer in enumerate(ANSWERS)]
    write_examples("examples.jsonl", rows)
    write_examples("pairs.jsonl", [row | {"rejected_response": "No idea"} for row in rows])


def prompts(stock):
    moving = [[user(video(2, 3), "And now?")]] if stock.name in WITH_VIDEO else []
    return [
        [user(image(64, 64, 0), "What?")],
        [user("Only text")],
        [user(image(90, 40, 1), image(40, 60, 2), "Two?")],
        *moving,
    ]


@pytest.mark.slow
@each_type
def test_four_examples_are_learned_and_the_export_gives_them_in_plain_transformers(stock):
    options = "--max-steps 30 --save-steps 30 --lr 5e-3 --rank 8 --batch-size 4 --accumulate 1 --schedule constant"
    assert train(stock.folder, "tuned", options) == 0
    exported = StockCheckpoint(stock.name, polyvlm.export("tuned", "exported", check=False))
    for seed, answer in enumerate(ANSWERS):
        ids = exported.generate([user({"type": "image", "path": f"{seed}.png"}, "What?")])
        assert exported.processor.decode(ids, skip_special_tokens=True) == answer


@pytest.mark.slow
@each_type
def test_cached_features_and_selected_labels_give_the_plain_loss_and_gradients(stock):
    model, processor = polyvlm.load(stock.folder, dtype="float32")
    model = get_peft_model(model, lora_config(model, r=2, init_lora_weights=False)).train()
    examples = [{"messages": [*prompt, reply("Yes" * (1 + n))]} for n, prompt in enumerate(prompts(stock))]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    plain = model(**ChatCollator(processor)(examples)).loss

    cache, collator = TrainingCache(model, processor), ItemCollator(processor)
    cache.budget, collator.inputs = 2**30, cache.inputs
    cache.completed(collator(examples))
    assert cache.backend.selects_labels()
    tower, head = count_calls(cache.backend.tower("image")), []
    model.get_output_embeddings().register_forward_hook(lambda _module, _args, logits: head.append(logits))
    batch = cache.completed(collator(examples))
    loss = cache.backend.loss(model, **batch).loss
    assert (tower, head[0].shape[1]) == ([], 1 + int((batch["labels"] != -100).sum()))
    assert_close(loss, plain)
    assert_close(*(torch.autograd.grad(value, trained) for value in (loss, plain)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
@each_type
def test_dpo_and_grpo_learn_from_the_models_own_log_probabilities(stock, method):
    model, _ = polyvlm.load(stock.folder, dtype="float32")
    conversations, adapter = prompts(stock), {"peft_config": lora_config(model, r=2)}
    rows = [{"prompt": prompt} for prompt in conversations]
    if method == "dpo":
        config = trl.DPOConfig("out", per_device_train_batch_size=1, gradient_accumulation_steps=len(rows), **QUIET)
        trainer = polyvlm.DPOTrainer(model, args=config, train_dataset=[row | REPLIES for row in rows], **adapter)
    else:
        config = trl.GRPOConfig("out", gradient_accumulation_steps=len(rows), beta=0.1, **GROUPS, **QUIET)
        trainer = polyvlm.GRPOTrainer(model, alternating, config, rows, **adapter)
    passes, loss = record_passes(trainer), trainer.train().training_loss
    assert method == "grpo" or loss == pytest.approx(math.log(2), abs=1e-5)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

    processor, plain = trainer.processor, stock.load()
    encoded = [processor.encode_conversation(prompt, add_generation_prompt=True) for prompt in conversations]
    assert len(passes) == 4 * len(rows)
    for prompt_ids, reply_ids, values in passes:
        [prompt] = [sequence for sequence in encoded if sequence.ids == prompt_ids.tolist()]
        plain.base_model.rope_deltas = None
        with torch.no_grad():
            logits = plain(**processor.collate([prompt.extended(reply_ids.tolist())], "right")).logits[0]
        assert_close(values, logits[len(prompt.ids) - 1 : -1].log_softmax(-1).gather(1, reply_ids[:, None])[:, 0], 1e-3)


def test_dpo_is_refused_if_trl_would_cap_logits_that_the_model_leaves(stock_checkpoints):
    model, _ = polyvlm.load(stock_checkpoints("gemma3").folder, dtype="float32")
    model.config.text_config.final_logit_softcapping = 0.1
    rows = [{"prompt": [user("Only text")]} | REPLIES]
    with pytest.raises(InputError, match="TRL does not compute the log-probabilities that Gemma3"):
        polyvlm.DPOTrainer(
            model, args=trl.DPOConfig("out", **QUIET), train_dataset=rows, peft_config=lora_config(model)
        )


@pytest.mark.slow
@each_type
def test_qlora_lowers_the_loss(stock):
    assert train(stock.folder, "out", "--quantize 4bit --max-steps 3 --save-steps 3 --accumulate 2") == 0
    results = read_json("out/training.json")["results"]
    assert results["loss"] < results["first_loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("gemma3", "--full"), ("qwen3_vl", "--parts language,vision")])
def test_a_run_resumes_exactly_and_is_trained_further(stock_checkpoints, name, options):
    folder = stock_checkpoints(name).folder
    options += " --max-steps 3 --accumulate 1 --eval-split 0.25 --metric cer --max-new-tokens 2 --system Brief."
    interrupt(folder, "out", options, 3)
    assert train(folder, "out", options) == train(folder, "unbroken", options) == 0
    assert_same_weights("out/checkpoint-3", "unbroken/checkpoint-3")
    assert train("out", "dpo", "--method dpo --accumulate 1", "pairs.jsonl") == 0
    assert read_json("dpo/training.json")["results"]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert train("dpo", "grpo", "--method grpo --reward cer --num-generations 2 --max-new-tokens 3 --accumulate 1") == 0
    assert read_json("grpo/task.json") == read_json("out/task.json") == {"prompt": "What?", "system": "Brief."}


@pytest.mark.slow
def test_accumulation_and_a_failed_check_leave_the_step_as_it_is(stock_checkpoints, monkeypatch):
    folder = stock_checkpoints("qwen3_vl").folder
    rows = [chat("<image>What?", "A long reply.", images=["0.png"]), chat("Text?", "No"), chat("More?"), chat("Hm?")]
    write_examples("examples.jsonl", [*rows, chat("<image>And?", images=["1.png"])])
    assert train(folder, "whole", "--batch-size 5 --accumulate 1") == train(folder, "parts", "--accumulate 3") == 0
    monkeypatch.setattr(checks.Reference, "agrees", lambda *_: False)
    with pytest.warns(UserWarning, match="Reusing features with image failed"):
        assert train(folder, "pixels", "--batch-size 5 --accumulate 1") == 0
    whole, *others = (
        read_json(f"{out}/checkpoint-1/trainer_state.json")["log_history"][0] for out in ("whole", "parts", "pixels")
    )
    assert others == [pytest.approx(whole, rel=1e-4)] * 2


@pytest.mark.slow
def test_a_batch_that_reaches_no_trained_weight_is_no_error(stock_checkpoints):
    write_examples("examples.jsonl", [chat("<image>What?", images=["0.png"]), chat("Text?")])
    assert train(stock_checkpoints("gemma3").folder, "out", "--parts vision --batch-size 1 --accumulate 2") == 0
    assert any(weight.any() for name, weight in tensors_in(Path("out")).items() if "lora_B" in name)


def test_the_stock_trainer_takes_the_collator_once_it_keeps_the_columns(stock_checkpoints):
    stock = stock_checkpoints("qwen3_vl")

    def trainer(**settings):
        model = stock.load()
        model = get_peft_model(model, lora_config(model))
        arguments = hf.TrainingArguments("run", max_steps=1, use_cpu=True, save_strategy="no", **settings)
        return hf.Trainer(model, arguments, ChatCollator(stock.processor), polyvlm.read_dataset("examples.jsonl"))

    with pytest.raises(InputError, match="remove_unused_columns=False"):
        trainer().train()
    expected = stock.load()(**ChatCollator(stock.processor)(polyvlm.read_dataset("examples.jsonl"))).loss.item()
    assert trainer(remove_unused_columns=False).train().training_loss == pytest.approx(expected, abs=1e-4)


def test_packing_is_refused_by_name(stock_checkpoints, capsys):
    assert train(stock_checkpoints("qwen3_vl").folder, "out", "--packing") == 1
    assert re.fullmatch(r"error: packing is not shown .* Qwen3VLProcessor .*\n", capsys.readouterr().err)


def test_info_says_what_a_model_gets(stock, capsys):
    assert main(["info", str(stock.folder)]) == 0
    printed = capsys.readouterr().out
    assert f"in transformers' {type(stock.model).__name__}" in printed
    assert re.search(rf"total +{stock.model.num_parameters():,}\n(.|\n)*Packing +no", printed)


@pytest.mark.slow
def test_info_runs_the_checks_on_request(stock_checkpoints, capsys):
    assert main(["info", str(stock_checkpoints("qwen3_vl").folder), "--check"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Feature cache +yes, with image and video\n(.|\n)*Joining caches +yes.*\n.*only +yes", printed)


def in_two_processes(folder):
    assert train(folder, "two", "--max-steps 2 --batch-size 1 --accumulate 1 --parts language,vision") == 0


@pytest.mark.slow
def test_two_processes_may_have_different_modalities(stock_checkpoints):
    folder = stock_checkpoints("gemma3").folder
    write_examples("examples.jsonl", [chat("<image>What?", "A long reply.", images=["0.png"]), chat("Text?")])
    result = launch_two(in_two_processes, folder)
    assert result.returncode == 0, result.stderr
    assert train(folder, "one", "--max-steps 2 --batch-size 2 --accumulate 1 --parts language,vision") == 0
    assert_same_weights("two", "one", 1e-3)
