"""PEFT beyond one plain LoRA adapter."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm import Chat, ChatCollator, InputError, lora_config
from polyvlm.hub_upload.export import export

from ..helpers import GREEDY, assert_close, image, reply, user

pytestmark = pytest.mark.slow

WITH_LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
VIRTUAL = [peft.PromptTuningConfig, peft.PromptEncoderConfig, peft.PrefixTuningConfig]


@torch.no_grad()
def trained(model):
    """Moves every trainable weight of every adapter away from its start."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.requires_grad or "lora_" in name:
            weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def with_virtual_tokens(tiny, method):
    torch.manual_seed(0)
    return peft.get_peft_model(tiny.load(), method(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()


def assert_same_logits(tiny, actual, expected):
    batch = tiny.inputs(tiny.conversations()[:4])
    logits = expected(**batch).logits
    assert not torch.allclose(logits[..., :100], tiny.model(**batch).logits[..., :100], atol=1e-3)
    assert_close(actual(**batch).logits, logits)


@pytest.mark.parametrize("method", ["dora", "ia3", "loha"])
def test_a_saved_adapter_of_another_method_loads(tiny, method, tmp_path):
    model = tiny.load()
    config = lora_config(model, ("language", "connector"), r=2, use_dora=True)
    if method == "ia3":
        config = peft.IA3Config(target_modules=config.target_modules, feedforward_modules=[])
    if method == "loha":
        config = peft.LoHaConfig(target_modules=config.target_modules, r=2)
    tuned = trained(peft.get_peft_model(model, config))
    tuned.save_pretrained(tmp_path)
    assert_same_logits(tiny, polyvlm.load(tmp_path)[0], tuned)


def test_a_dora_adapter_is_exported(onevision, tmp_path):
    model = onevision.load()
    tuned = trained(peft.get_peft_model(model, lora_config(model, r=2, use_dora=True)))
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(onevision, polyvlm.load(export(tmp_path / "adapter", tmp_path / "out", check=False))[0], tuned)


def test_all_linear_adapts_only_what_peft_can_run(tiny):
    model = trained(peft.get_peft_model(tiny.load(), peft.LoraConfig(r=2, target_modules="all-linear")))
    batch = tiny.inputs(tiny.conversations()[:4])
    logits = model(**batch).logits
    assert not torch.allclose(logits, tiny.model(**batch).logits, atol=1e-3)
    assert_close(model.merge_and_unload()(**batch).logits, logits, 1e-3)


@pytest.mark.parametrize("way", ["modules_to_save", "frozen", "trainable_token_indices"])
def test_an_adapter_with_a_grown_vocabulary(tiny, way, tmp_path):
    if tiny.spec.routes_by_ids:
        pytest.skip("its vocabulary is fixed")
    model, processor = polyvlm.load(tiny.folder)
    processor.tokenizer.add_tokens([f"<bin{number}>" for number in range(200)])
    model.resize_token_embeddings(size := len(processor.tokenizer), mean_resizing=False)
    options = {"modules_to_save": ["embed_tokens", "lm_head"], "trainable_token_indices": [size - 1]}
    tuned = trained(
        peft.get_peft_model(model, lora_config(model, r=2, **{way: options[way]} if way in options else {}))
    )
    tuned.save_pretrained(tmp_path / "adapter")
    processor.tokenizer.save_pretrained(tmp_path / "adapter")

    chat = [user(image(50, 40), "<bin199>?")]
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    for folder in (tmp_path / "adapter", export(tmp_path / "adapter", tmp_path / "out", check=False)):
        loaded, processor = polyvlm.load(folder)
        assert processor.apply_chat_template(chat, tokenize=True) == inputs.input_ids.tolist()
        assert_close(loaded(**inputs).logits, tuned(**inputs).logits)


@pytest.mark.parametrize(
    ("name", "head"), [("llava-onevision", False), ("qwen2.5-omni", True), ("qwen2.5-omni", False)]
)
def test_trained_new_tokens_without_the_embeddings(checkpoints, name, head, tmp_path):
    tiny = checkpoints(name)
    model, size = tiny.load(), tiny.model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    indices = {table: [size, size + 1] for table in ["embed_tokens", "lm_head"][: 1 + head]}
    tuned = trained(peft.get_peft_model(model, lora_config(model, r=2, trainable_token_indices=indices)))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ids = torch.tensor([[5, size, size + 1]])
    for source in (lambda: tmp_path / "adapter", lambda: export(tmp_path / "adapter", tmp_path / "out", check=False)):
        if head or model.config.tie_word_embeddings:
            assert_close(polyvlm.load(source())[0](ids).logits, tuned(ids).logits)
        else:
            with pytest.raises(InputError, match="save_embedding_layers"):
                polyvlm.load(source())
    with pytest.raises(InputError, match="resize_token_embeddings"):
        tiny.model(ids)


@pytest.mark.parametrize("method", VIRTUAL)
def test_virtual_tokens_train_and_generate_with_media(tiny, method):
    chats, examples = tiny.conversations(), tiny.training_examples()
    model, collator = with_virtual_tokens(tiny, method), ChatCollator(tiny.processor)
    if tiny.spec.routes_by_ids:
        for batch in (collator(examples), collator(examples[3:4])):
            with pytest.raises(InputError, match="use LoRA"):
                model(**batch)
        return

    # A batch's loss is that of its examples, and the media bears on it.
    batches = [collator([example]) for example in examples]
    counts = torch.stack([(batch["labels"] != -100).sum() for batch in batches])
    losses = torch.stack([model(**batch).loss for batch in batches])
    loss = model(**collator(examples)).loss
    assert_close(loss, (losses * counts).sum() / counts.sum())
    assert model(**collator([{"messages": [user(image(90, 60, 9), "What is this?"), reply("Yes")]}])).loss != losses[0]
    model.train()(**collator(examples)).loss.backward()
    assert all(weight.grad.any() for weight in model.prompt_encoder.parameters())

    # Each step of `generate` is what training computes for the same tokens.
    for chat in (chats[0], chats[-1]):
        inputs = tiny.inputs(chat)
        output = model.eval().generate(**inputs, **WITH_LOGITS)
        new = output.sequences[:, -GREEDY["max_new_tokens"] : -1]
        more = {"input_ids": new, "attention_mask": torch.ones_like(new), "mm_token_type_ids": torch.zeros_like(new)}
        longer = {**inputs, **{name: torch.cat([inputs[name], tail], 1) for name, tail in more.items()}}
        assert_close(torch.stack(output.logits, 1), model(**longer).logits[:, -len(output.logits) :])


@pytest.mark.parametrize("method", VIRTUAL)
def test_virtual_tokens_are_saved_and_chat_but_do_not_pack(onevision, method, tmp_path):
    model = with_virtual_tokens(onevision, method)
    model.save_pretrained(tmp_path)
    chat = Chat(*polyvlm.load(tmp_path))
    for content in ([image(50, 40), "What?"], "Why?"):
        answer = chat.send(content, **GREEDY)
        ids = model.generate(**onevision.inputs(chat.messages[:-1]), **GREEDY)[0, -GREEDY["max_new_tokens"] :]
        assert answer == onevision.processor.text_encoder().decode_reply(ids.tolist())
    with pytest.raises(InputError, match=r"(?i)packed"):
        model(**ChatCollator(onevision.processor, packing=True)(onevision.training_examples()))
    with pytest.raises(InputError, match=r"polyvlm\.load"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def two_adapters(tiny, parts):
    model = tiny.load()
    config = lora_config(model, parts, r=2)
    model = peft.get_peft_model(model, config, adapter_name="first")
    model.add_adapter("second", config)
    return trained(model)


@pytest.mark.parametrize("beams", [1, 2])
def test_adapter_names_give_each_sequence_its_own_adapter_in_every_part(tiny, beams):
    parts = [part for part in ("language", "connector", "vision", "audio") if tiny.model.base_model.lora_targets(part)]
    model, chats = two_adapters(tiny, parts), tiny.conversations()[2:]
    names = ["first", "second", "second", "first", "second", "first", "first", "second"][: len(chats)]
    together = model.generate(**tiny.inputs(chats), **WITH_LOGITS, num_beams=beams, adapter_names=names)
    for index, (chat, name) in enumerate(zip(chats, names, strict=True)):
        model.set_adapter(name)
        alone = model.generate(**tiny.inputs(chat), **WITH_LOGITS, num_beams=beams)
        assert_close(torch.stack(together.logits)[:, index * beams], torch.stack(alone.logits)[:, 0])


def test_a_failed_call_leaves_no_adapter_names_behind(onevision):
    model, inputs = two_adapters(onevision, ["language"]), onevision.inputs([user("Hi")])
    expected = model(**inputs).logits
    with pytest.raises(ZeroDivisionError):
        model.generate(**inputs, **GREEDY, adapter_names=["second"], logits_processor=[lambda *_: 1 / 0])
    assert_close(model(**inputs).logits, expected)
