"""TRL's `SFTTrainer`: with `ChatCollator` it computes our loss, and placeholders without their media are refused."""

import re
import wave

import datasets
import pytest
import torch
from transformers import AutoProcessor
from trl import SFTConfig, SFTTrainer

from polyvlm import ChatCollator, InputError, lora_config
from polyvlm.loading.load import load_processor

from ..helpers import ROOT, assert_close, pil_image, reply, user, write_video
from ..tiny import NAMES

pytestmark = pytest.mark.slow

RATE = 0.1
WITH_OUR_COLLATOR = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A message part per modality. They name files, as a table needs them to."""
    folder = tmp_path_factory.mktemp("media")
    pil_image(60, 50).save(folder / "a.png")
    write_video(folder / "a.mp4", frames=4, fps=2)
    with wave.open(str(folder / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((9000 * torch.arange(8000).sin()).short().numpy().tobytes())
    names = {"image": "a.png", "video": "a.mp4", "audio": "a.wav"}
    return {modality: {"type": modality, modality: str(folder / name)} for modality, name in names.items()}


def example(*content, **columns):
    return {"messages": [user(*content, "What?"), reply("That" + "!" * len(content))], **columns}


def sft(tiny, examples, folder, collator=None, peft_config=None, model=None, processor=None, **settings):
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = SFTConfig(folder, use_cpu=True, bf16=False, disable_tqdm=True, **defaults | settings)
    data, processor = datasets.Dataset.from_list(examples), processor or load_processor(str(tiny.folder))
    return SFTTrainer(
        model or tiny.load(), arguments, collator, data, processing_class=processor, peft_config=peft_config
    )


@pytest.mark.parametrize(("name", "packing"), [*((name, False) for name in NAMES), ("qwen2.5-omni", True)])
def test_a_step_with_our_collator_follows_our_loss(checkpoints, name, parts, packing, tmp_path):
    tiny = checkpoints(name)
    examples = [example(), *(example(parts[modality]) for modality in tiny.modalities)]
    collator = ChatCollator(tiny.processor, packing=packing)
    trainer = sft(tiny, examples, tmp_path, collator, per_device_train_batch_size=len(examples), **WITH_OUR_COLLATOR)
    # TRL adds the routers' loss whenever the config has a weight for it.
    model = tiny.load().train()
    loss = model(**ChatCollator(tiny.processor)(examples), output_router_logits=trainer.aux_loss_enabled).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    assert_close(trainer.model.state_dict(), model.state_dict(), 1e-5)


def test_adapters_learn_from_video_and_audio(checkpoints, parts, tmp_path):
    tiny = checkpoints("qwen2.5-omni")
    examples, model = [example(parts["video"]), example(), example(parts["audio"])], tiny.load()
    config, collator = lora_config(model, ("vision", "audio")), ChatCollator(tiny.processor)
    settings = {"per_device_train_batch_size": 1, "max_steps": 3, **WITH_OUR_COLLATOR}
    sft(tiny, examples, tmp_path, collator, config, model, **settings).train()
    for block in (*model.get_encoder("video").used_blocks(), *model.get_encoder("audio").used_blocks()):
        assert block.self_attn.out_proj.lora_B.default.weight.abs().max() > 1e-5


def test_the_example_in_the_docs(onevision, parts, tmp_path, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training-at-scale.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    processor = AutoProcessor.from_pretrained(onevision.folder)
    names = {
        "model": onevision.load(),
        "processor": processor,
        "examples": [example(parts["video"]), example(parts["image"])],
    }
    exec(code.replace('"tuned"', '"tuned", use_cpu=True, max_steps=1'), names)
    assert (tmp_path / "tuned/checkpoint-1/adapter_model.safetensors").is_file()


def test_our_collator_takes_trls_layout(onevision, parts, tmp_path):
    examples, collator = [example({"type": "image"}, images=[pil_image(60, 50)])], ChatCollator(onevision.processor)
    expected = onevision.model(**collator([example(parts["image"])])).loss.item()
    assert sft(onevision, examples, tmp_path, collator).train().training_loss == pytest.approx(expected, abs=1e-5)


def test_our_collator_names_the_setting_that_it_needs(onevision, parts, tmp_path):
    with pytest.raises(InputError, match=r"`remove_unused_columns=False` to .*`SFTConfig`"):
        sft(onevision, [example(parts["video"])], tmp_path, ChatCollator(onevision.processor)).train()


@pytest.mark.parametrize("name", NAMES)
def test_by_default_trl_drops_the_media_and_is_refused(checkpoints, name, parts, tmp_path):
    tiny = checkpoints(name)
    for modality in tiny.modalities[-2:]:
        with pytest.raises(InputError, match=r"placeholders .*ChatCollator"):
            sft(tiny, [example(parts[modality])], tmp_path).train()


@pytest.mark.parametrize("name", NAMES)
def test_by_default_trl_labels_placeholders_and_is_refused(checkpoints, name, tmp_path):
    tiny = checkpoints(name)
    model = tiny.load()
    examples = [example({"type": "image"}, images=[pil_image(60, 50)])]
    with pytest.raises(InputError, match=r"covers the placeholders .*ChatCollator"):
        sft(tiny, examples, tmp_path, None, lora_config(model), model).train()


def test_labels_on_the_placeholders_of_a_stock_processor_are_refused_too(checkpoints, tmp_path):
    tiny = checkpoints("smolvlm")
    examples = [example({"type": "image"}, images=[pil_image(60, 50)])]
    with pytest.raises(InputError, match="covers the placeholders"):
        sft(tiny, examples, tmp_path, processor=AutoProcessor.from_pretrained(tiny.folder)).train()


def test_a_tag_whose_column_does_not_reach_our_collator_is_refused(onevision, parts, tmp_path):
    examples = [
        example({"type": "image"}, {"type": "video"}, images=[pil_image(60, 50)], videos=[parts["video"]["video"]])
    ]
    with pytest.raises(InputError, match="video"):
        sft(onevision, examples, tmp_path, ChatCollator(onevision.processor)).train()


def test_trls_own_packing_of_text_keeps_samples_apart(checkpoints, tmp_path):
    tiny = checkpoints("qwen2.5-omni")
    examples = [{"messages": [user("Hi"), reply("Yes" * n)]} for n in (1, 9, 4, 2)]
    padded = sft(tiny, examples, tmp_path).train().training_loss
    packed = sft(tiny, examples, tmp_path, packing=True, max_length=256).train().training_loss
    assert packed == pytest.approx(padded, abs=1e-5)
