"""DPO and GRPO, with TRL's own trainers and with ours: the media reaches the log-probabilities that they learn from."""

import math

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoProcessor

import polyvlm
from polyvlm import InputError, lora_config
from polyvlm.loading.load import load_processor

from ..helpers import assert_close, count_calls, encode, image, pil_image, reply, user, video
from ..tiny import NAMES

pytestmark = pytest.mark.slow

QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
QUIET |= {"learning_rate": 0.01, "router_aux_loss_coef": 0, "report_to": []}
GROUPS = {"num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 2, "disable_dropout": True}
OUR_CLASS = {"model_init_kwargs": {"architecture": AutoModelForCausalLM}}  # For a reference model that TRL loads.
REPLIES = {"chosen": "A cat", "rejected": "Two dogs!"}


def audio(seed):
    return {"type": "audio", "audio": torch.randn(8000, generator=torch.Generator().manual_seed(seed)).numpy() / 4}


PARTS = {"image": lambda seed: image(60, 50, seed), "video": lambda seed: video(2, seed), "audio": audio}


def alternating(completions, **_):
    return [float(index % 2) for index in range(len(completions))]


def loaded(tiny, tuning):
    """The model, and the trainer's argument for its adapter."""
    model, _ = polyvlm.load(tiny.folder, dtype="float32", quantize="4bit" if tuning == "qlora" else None)
    return model, {} if tuning == "full" else {"peft_config": lora_config(model, r=2)}


def record_passes(trainer):
    """A list that gets the ids, the labels and the log-probabilities of each sequence that the trainer scores."""
    passes = []

    def record(module, args, kwargs, output):
        if kwargs.get("fused_lm_head"):
            columns = kwargs["input_ids"], kwargs["attention_mask"].bool(), kwargs["labels"] != -100, output.log_probs
            for ids, real, labelled, values in zip(*columns, strict=True):
                passes.append((ids[real & (labelled.cumsum(0) == 0)], ids[labelled], values[labelled[1:]].detach()))

    for model in filter(None, (trainer.model, trainer.ref_model)):
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        model.register_forward_hook(record, with_kwargs=True)
    return passes


@torch.no_grad()
def plain_log_probs(model, processor, prompt, prompt_ids, reply_ids):
    """For the media of `prompt`, or None if the ids have no place for it. TRL's DPO leaves out a first `<s>`."""
    inputs, ids = encode(processor, prompt), torch.cat([prompt_ids, reply_ids])[None]
    start = int(inputs["input_ids"][0, 0] != prompt_ids[0])
    types = inputs["mm_token_type_ids"][:, start:]
    end = int(types.cumsum(1).argmax()) + 3
    has_places = model.base_model.find_spans(prompt_ids[None], ()).any()
    if not inputs["input_ids"][0, start : start + end].equal(prompt_ids[:end]) or has_places != types.any():
        return None
    types = torch.nn.functional.pad(types, (0, ids.shape[1] - types.shape[1]))
    logits = model(**{**inputs, "input_ids": ids, "attention_mask": None, "mm_token_type_ids": types}).logits
    return logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1).gather(1, reply_ids[:, None])[:, 0]


def assert_plain(model, processor, prompts, passes, per_prompt):
    """Each pass is that of just one of `prompts`, though some differ only in their media."""
    matches = []
    for *ids, values in passes:
        expected = [plain_log_probs(model, processor, prompt, *ids) for prompt in prompts]
        [match] = [n for n, plain in enumerate(expected) if plain is not None and (plain - values).abs().max() < 1e-4]
        matches.append(match)
    assert sorted(matches) == sorted(list(range(len(prompts))) * per_prompt)


def image_rows():
    """Equal sizes, a tall image and two images: as many images as rows twice over would hide a wrong split."""
    lists = [[(60, 50, 0)], [(60, 50, 1)], [(40, 130, 2), (30, 30, 3)], []]
    images = [[pil_image(*size) for size in sizes] for sizes in lists]
    prompts = [[user(*({"type": "image", "image": one} for one in own), "What?")] for own in images]
    return [{"prompt": [{"role": "user", "content": "What?"}], "images": own} for own in images], prompts


@pytest.mark.parametrize("tuning", ["full", "lora", "qlora"])
@pytest.mark.parametrize("name", NAMES)
def test_trls_dpo_trainer_takes_images(checkpoints, name, tuning, tmp_path):
    tiny, (rows, prompts) = checkpoints(name), image_rows()
    replies = {side: [{"role": "assistant", "content": text}] for side, text in REPLIES.items()}
    data, (model, adapter) = datasets.Dataset.from_list([row | replies for row in rows]), loaded(tiny, tuning)
    config = trl.DPOConfig(tmp_path, per_device_train_batch_size=4, **QUIET)
    reference = tiny.load() if tuning == "full" else None
    trainer = trl.DPOTrainer(model, reference, config, None, data, processing_class=tiny.processor, **adapter)
    passes = record_passes(trainer)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)
    assert trainer.state.log_history[0]["logps/chosen"] < 0
    assert_plain(loaded(tiny, tuning)[0], tiny.processor, prompts, passes, per_prompt=4)


@pytest.mark.parametrize("tuning", ["full", "lora", "qlora"])
@pytest.mark.parametrize("name", NAMES)
def test_trls_grpo_trainer_takes_images(checkpoints, name, tuning, tmp_path):
    tiny, (rows, prompts) = checkpoints(name), image_rows()
    data, (model, adapter) = datasets.Dataset.from_list(rows), loaded(tiny, tuning)
    config = trl.GRPOConfig(tmp_path, gradient_accumulation_steps=4, beta=0.1, **OUR_CLASS, **GROUPS, **QUIET)
    trainer = trl.GRPOTrainer(model, alternating, config, data, processing_class=tiny.processor, **adapter)
    passes, before = record_passes(trainer), [w.detach().clone() for w in model.parameters() if w.requires_grad]
    trainer.train()
    assert_plain(loaded(tiny, tuning)[0], tiny.processor, prompts, passes, per_prompt=4)
    assert not all(map(torch.equal, before, (weight for weight in model.parameters() if weight.requires_grad)))


def test_trls_trainers_take_transformers_processor_for_smolvlm(checkpoints, tmp_path):
    tiny, (rows, prompts) = checkpoints("smolvlm"), image_rows()
    config = trl.GRPOConfig(tmp_path, gradient_accumulation_steps=2, beta=0.1, **OUR_CLASS, **GROUPS, **QUIET)
    data, processor = datasets.Dataset.from_list(rows[:2]), AutoProcessor.from_pretrained(tiny.folder)
    trainer = trl.GRPOTrainer(tiny.load(), alternating, config, data, processing_class=processor)
    passes = record_passes(trainer)
    trainer.train()
    assert_plain(tiny.model, tiny.processor, prompts[:2], passes, per_prompt=4)


def mixed_prompts(tiny):
    pairs = [[user(PARTS[modality](seed), "What?")] for modality in tiny.modalities for seed in (0, 1)]
    return [*pairs, [user("Only text")]]


def ours(method, tiny, folder, rows, tuning="lora", parts=None, **settings):
    model, adapter = loaded(tiny, tuning)
    adapter = {"peft_config": lora_config(model, parts, r=2)} if parts else adapter
    if method == "dpo":
        config = trl.DPOConfig(folder, per_device_train_batch_size=len(rows), **QUIET | settings)
        return polyvlm.DPOTrainer(model, args=config, train_dataset=[row | REPLIES for row in rows], **adapter)
    config = trl.GRPOConfig(folder, gradient_accumulation_steps=len(rows), beta=0.1, **GROUPS, **QUIET | settings)
    return polyvlm.GRPOTrainer(model, alternating, config, rows, **adapter)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("method", ["dpo", "grpo"])
@pytest.mark.parametrize("name", NAMES)
def test_our_trainers_take_all_media(checkpoints, name, method, tuning, tmp_path):
    tiny = checkpoints(name)
    prompts = mixed_prompts(tiny)
    trainer = ours(method, tiny, tmp_path, [{"prompt": prompt} for prompt in prompts], tuning)
    passes, loss = record_passes(trainer), trainer.train().training_loss
    assert_plain(tiny.model, tiny.processor, prompts, passes, per_prompt=4)
    assert method == "grpo" or loss == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_frozen_encoder_sees_each_item_once(checkpoints, method, tmp_path):
    tiny = checkpoints("qwen2.5-omni")
    trainer = ours(method, tiny, tmp_path, [{"prompt": prompt} for prompt in mixed_prompts(tiny)])
    vision, hearing = (count_calls(trainer.model.get_encoder(modality)) for modality in ("image", "audio"))
    trainer.train()
    assert (len(vision), len(hearing)) == (4, 2)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_adapters_on_the_encoders_learn_from_columns_of_video_and_audio(checkpoints, method, tmp_path):
    rows = [{"prompt": "What?", "videos": [video(2)["video"]]}, {"prompt": "What?", "audios": [audio(0)["audio"]]}]
    trainer = ours(method, checkpoints("qwen2.5-omni"), tmp_path, rows, parts=("vision", "audio"))
    trainer.train()
    for modality in ("video", "audio"):
        [block, *_] = trainer.model.get_encoder(modality).used_blocks()
        assert block.self_attn.out_proj.lora_B.default.weight.abs().max() > 1e-5


def test_a_reference_with_another_tower_sees_the_media_itself(onevision, tmp_path):
    model, reference, prompt = onevision.load(), onevision.load(), [user(image(60, 50), "What?")]
    model.requires_grad_(False).get_decoder().requires_grad_(True)
    reference.base_model.multi_modal_projector.linear_1.weight.data.neg_()
    config = trl.DPOConfig(tmp_path, **QUIET)
    trainer = polyvlm.DPOTrainer(model, reference, config, train_dataset=[{"prompt": prompt} | REPLIES])
    passes = record_passes(trainer)
    trainer.train()
    *ids, values = passes[-1]
    assert_close(values, plain_log_probs(reference, onevision.processor, prompt, *ids))


def test_reward_functions_get_the_columns(onevision, tmp_path):
    seen, rows = [], [{"prompt": "What?", "image": pil_image(30, 30, n), "answer": n} for n in (0, 1)]

    def reward(completions, answer, image, **_):
        seen.extend(zip(answer, image, map(type, completions), strict=True))
        return answer

    config = trl.GRPOConfig(tmp_path, gradient_accumulation_steps=2, shuffle_dataset=False, **GROUPS, **QUIET)
    polyvlm.GRPOTrainer(onevision.load(), reward, config, rows).train()
    assert seen == [(row["answer"], row["image"], str) for row in rows for _ in range(2)]


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_our_trainers_refuse_media_that_they_would_not_read(onevision, method, tmp_path):
    with pytest.raises(InputError, match="`clip` would be ignored"):
        ours(method, onevision, tmp_path, [{"prompt": "What?", "clip": "a.mp4"}]).train()


def test_settings_that_go_around_the_media_are_refused(onevision, tmp_path):
    with pytest.raises(InputError, match="`precompute_ref_log_probs` does not go"):
        ours("dpo", onevision, tmp_path, [{"prompt": "What?"}], precompute_ref_log_probs=True)


def stock(method, tiny, folder, prompt, **columns):
    model, adapter = loaded(tiny, "lora")
    row, parts = {"prompt": prompt, **columns}, {"processing_class": tiny.processor, **adapter}
    if method == "grpo":
        config = trl.GRPOConfig(folder, **GROUPS, **QUIET)
        return trl.GRPOTrainer(model, alternating, config, datasets.Dataset.from_list([row]), **parts)
    row |= {name: [reply(name)] for name in (REPLIES if method == "dpo" else ["completion"])}
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if method == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    return trainer(model, args=config(folder, **QUIET), train_dataset=datasets.Dataset.from_list([row]), **parts)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trls_trainers_are_refused_a_tag_whose_column_they_drop(onevision, method, tmp_path):
    with pytest.raises(InputError, match="has the tag <video>, but no video"):
        stock(method, onevision, tmp_path, [user("<video>What?")], videos=["a.mp4"]).train()


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-4.5"])
def test_trls_trainers_are_refused_a_video_in_the_messages(checkpoints, name, method, tmp_path):
    pil_image(48, 36).save(tmp_path / "frame.png")
    prompt = [user({"type": "video", "video": [str(tmp_path / "frame.png")]}, "What?")]
    with pytest.raises(InputError, match=r"polyvlm\.DPOTrainer"):
        stock(method, checkpoints(name), tmp_path, prompt).train()


def test_the_reference_is_the_model_as_it_was_given(onevision, tmp_path):
    model = onevision.load()
    model.get_decoder().norm.weight.data.neg_()
    expected = {name: weight.clone() for name, weight in model.state_dict().items()}
    rows = [{"prompt": "What?"} | REPLIES]
    dpo = polyvlm.DPOTrainer(model, args=trl.DPOConfig(tmp_path, **QUIET), train_dataset=rows)
    grpo = polyvlm.GRPOTrainer(model, alternating, trl.GRPOConfig(tmp_path, beta=0.1, **GROUPS, **QUIET), rows)
    passes = record_passes(grpo)
    grpo.train()
    grpo.train()
    for trainer in (dpo, grpo):
        assert_close(trainer.ref_model.state_dict(), expected, 0)
    *ids, values = passes[-4]  # Of the reference model, after a step has changed the other.
    assert_close(values, plain_log_probs(dpo.ref_model, onevision.processor, [user("What?")], *ids))


def test_dpo_cuts_a_pair_only_if_asked(onevision, tmp_path):
    rows = [{"prompt": "What?", "chosen": "a b " * 600 + "cat", "rejected": "a b " * 600 + "dog"}]

    def length(**settings):
        config = trl.DPOConfig(tmp_path, **QUIET, **settings)
        return (
            polyvlm.DPOTrainer(onevision.load(), args=config, train_dataset=rows)
            .data_collator(rows)["input_ids"]
            .shape[1]
        )

    assert length() == length(max_length=None) > 1024
    assert length(max_length=100) == 100


def test_a_reward_function_gets_the_text_that_predict_gives(onevision, tmp_path):
    model, processor, seen = onevision.load(), load_processor(str(onevision.folder)), []
    processor.tokenizer.add_tokens(["<box>"], special_tokens=True)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    forced = {"sequence_bias": [[[processor.tokenizer.convert_tokens_to_ids("<box>")], 1000.0]]}
    [predicted] = polyvlm.predict(model, processor, [[user("What?")]], max_new_tokens=4, **forced)

    def reward(completions, **_):
        seen.extend(messages[0]["content"] for messages in completions)
        return [0.0] * len(completions)

    config = trl.GRPOConfig(tmp_path, generation_kwargs=forced, **GROUPS, **QUIET)
    polyvlm.GRPOTrainer(model, reward, config, [{"prompt": [user("What?")]}], processing_class=processor).train()
    assert seen == [predicted.text] * 2 == ["<box>" * 4] * 2
