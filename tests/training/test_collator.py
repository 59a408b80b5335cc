"""`ChatCollator` at the edges, and with the stock `Trainer` from data to a saved model."""

import json
import subprocess
import sys

import datasets
import pytest
import torch
from peft import get_peft_model
from transformers import AutoProcessor, Trainer, TrainingArguments

from polyvlm import Chat, ChatCollator, InputError, lora_config
from polyvlm.processors.core.task import Task

from ..helpers import GREEDY, assert_close, image, pil_image, reply, user
from ..properties.test_01_official_in import GOLDENS
from ..tiny import TINY_MODELS


def labelled(processor, messages, **options):
    labels = ChatCollator(processor, **options)([{"messages": messages}])["labels"]
    return processor.decode(labels[labels != -100])


@pytest.mark.parametrize("golden", GOLDENS)
def test_labels_with_the_checkpoints_own_templates(golden, shared):
    processor = AutoProcessor.from_pretrained(shared / "goldens" / golden / "checkpoint")
    end = TINY_MODELS[golden].end_token
    messages = [user(image(90, 60), "Yes"), reply("Yes"), user("Yes?"), reply("It is!")]
    processor = processor.with_task(Task(processor_kwargs={"enable_thinking": False}))
    assert labelled(processor, messages) == f"Yes{end}It is!{end}"


@pytest.mark.parametrize(("version", "text"), [("2.6", "\nA line"), ("2.0", "Alone")])
def test_a_token_that_would_straddle_the_reply_is_split(checkpoints, version, text):
    tiny = checkpoints(f"minicpm-v-{version}")
    prompt = tiny.inputs([user("Hi")]).input_ids[0]
    assert not tiny.inputs([user("Hi"), reply(text)]).input_ids[0, : len(prompt)].equal(prompt)
    batch = ChatCollator(tiny.processor)([{"messages": [user("Hi"), reply(text)]}])
    assert batch.input_ids[0, : len(prompt)].equal(prompt)
    assert labelled(tiny.processor, [user("Hi"), reply(text)]) == text + tiny.spec.end_token


def test_templates_that_rewrite_replies(checkpoints, minicpm):
    messages = [user("A"), reply("<think>x</think>one"), user("B"), reply("<think>y</think>two")]
    assert labelled(minicpm.processor, messages) == "one<|im_end|><think>y</think>two<|im_end|>"
    assert labelled(checkpoints("minicpm-v-2.5").processor, [user("A"), reply("  one \n")]) == "one<|eot_id|>"


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_tool_calls_are_part_of_the_reply(minicpm, stored):
    processor = AutoProcessor.from_pretrained(minicpm.folder)
    processor.chat_template = (
        "{{ tools[0].name }}{% for m in messages %}<|im_start|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}[{{ call.name }}]{% endfor %}<|im_end|>{% endfor %}"
    )
    messages = [user("Time?"), {"role": "assistant", "tool_calls": [{"name": "now"}]}, {"role": "tool", "content": "9"}]
    batch = ChatCollator(processor)([{"messages": messages, "tools": stored([{"name": "clock<|im_end|>"}])}])
    assert processor.decode(batch["labels"][batch["labels"] != -100]) == "[now]<|im_end|>"
    assert processor.decode(batch.input_ids[0], skip_special_tokens=True).startswith("clock<|im_end|>Time?")


def test_assistant_masks_need_no_markers_in_the_template(onevision):
    chats = [[user(image(90, 60), "What?"), reply("A cat.")], [user("Hi"), reply("Hello")]]
    batch = onevision.inputs(chats, add_generation_prompt=False, return_assistant_tokens_mask=True)
    assert onevision.processor.decode(batch.input_ids[batch.assistant_masks == 1]) == "A cat.<|im_end|>Hello<|im_end|>"


def test_max_length_never_cuts_a_span(tiny):
    example = {"messages": [user(image(30, 30, 1), "A?"), reply("One"), user(image(90, 60, 2), "B?"), reply("Two")]}
    whole = ChatCollator(tiny.processor)([example])
    first = int((whole["labels"][0] != -100).nonzero()[0])
    with pytest.raises(InputError, match="leaves no label"):
        ChatCollator(tiny.processor, max_length=first)([example])
    expected = tiny.model(**whole).logits
    for limit in range(first + 1, whole.input_ids.shape[1] + 2, 3):
        batch = ChatCollator(tiny.processor, max_length=limit)([example])
        length = batch.input_ids.shape[1]
        assert length <= limit
        torch.testing.assert_close(tiny.model(**batch).logits, expected[:, :length], atol=1e-4, rtol=0)


def test_the_placeholders_of_an_image_in_a_reply_get_no_labels(tiny):
    shown = {**user("This:", image(90, 60), "See?"), "role": "assistant"}
    batch = ChatCollator(tiny.processor)([{"messages": [user("Show me."), shown]}])
    assert batch.mm_token_type_ids.any()
    assert (batch["labels"][batch.mm_token_type_ids > 0] == -100).all()
    assert tiny.processor.decode(batch["labels"][batch["labels"] != -100]).endswith("See?" + tiny.spec.end_token)


def test_max_length_counts_tokens_and_leaves_audio_whole(checkpoints):
    tiny = checkpoints("qwen2.5-omni")
    [example] = tiny.training_examples()[-2:-1]
    whole = ChatCollator(tiny.processor)([example])
    cut = ChatCollator(tiny.processor, max_length=whole.input_ids.shape[1] - 3)([example])
    assert cut.input_ids.equal(whole.input_ids[:, :-3])
    assert cut.input_features.equal(whole.input_features)


def test_media_in_a_column_is_never_left_out(onevision, tmp_path):
    pil_image(60, 50).save(path := tmp_path / "a.png")
    collator = ChatCollator(onevision.processor)
    inline = {"messages": [user(image(60, 50), "What?"), reply("That")]}
    tagged = {"messages": [{"role": "user", "content": "<image>What?"}, reply("That")], "images": [str(path)]}
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    for example in (tagged, inline | {"image": "a name, not the source", "videos": []}):
        [batch] = Trainer(onevision.load(), arguments, collator, [example]).get_train_dataloader()
        assert_close(dict(batch), dict(collator([inline])), 0)
    with pytest.raises(InputError, match=r"example 0 of the batch: .* 1 file\(s\) in `videos`"):
        collator([inline | {"videos": ["clip.mp4"]}])


def test_errors(onevision):
    with pytest.raises(InputError, match="remove_unused_columns=False"):
        ChatCollator(onevision.processor)([{}])
    with pytest.raises(InputError, match=r"message 1: its `weight` is 0\.5"):
        labelled(onevision.processor, [user("Hi"), reply("Not this", weight=0.5)])
    with pytest.raises(InputError, match="raw `messages`"):
        onevision.model(**onevision.inputs([user("Hi")]), messages=[[]])


ANSWER_FROM_EACH_FOLDER = """
import json, sys, polyvlm
from transformers import AutoModelForCausalLM, AutoProcessor
content, settings, *folders = map(json.loads, sys.argv[1:])
chats = [polyvlm.Chat(AutoModelForCausalLM.from_pretrained(f), AutoProcessor.from_pretrained(f)) for f in folders]
print(json.dumps([chat.send(content, **settings) for chat in chats]))
"""


@pytest.mark.slow
def test_tuned_models_answer_from_their_folders_in_a_new_process(checkpoints, tmp_path):
    """For each family: a merged model, an adapter's checkpoint and a full fine-tune's checkpoint."""
    pil_image(60, 50).save(tmp_path / "a.png")
    content = [{"type": "image", "path": str(tmp_path / "a.png")}, {"type": "text", "text": "What?"}]
    data = datasets.Dataset.from_list([{"messages": [user(*content), reply("Stripes")], "id": 7}] * 2)
    expected = {}
    for tiny in map(checkpoints, TINY_MODELS):
        untrained = Chat(tiny.model, tiny.processor).send(content, **GREEDY)
        for with_lora in (True, False):
            out, model = tmp_path / f"{tiny.spec.name}-{with_lora}", tiny.load()
            model = get_peft_model(model, lora_config(model, ("language", "connector"))) if with_lora else model
            processor = AutoProcessor.from_pretrained(tiny.folder)
            arguments = TrainingArguments(out, max_steps=4, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
            Trainer(model, arguments, ChatCollator(processor), data, processing_class=processor).train()
            answer = expected[str(out / "checkpoint-4")] = Chat(model.eval(), processor).send(content, **GREEDY)
            assert answer != untrained
            if with_lora:
                model.merge_and_unload().save_pretrained(out / "merged")
                processor.save_pretrained(out / "merged")
                expected[str(out / "merged")] = answer

    command = [sys.executable, "-c", ANSWER_FROM_EACH_FOLDER, *map(json.dumps, (content, GREEDY, *expected))]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == list(expected.values())


def test_trainer_keeps_the_media_columns_of_processed_examples(tiny, tmp_path):
    example = dict(ChatCollator(tiny.processor)(tiny.training_examples()))
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=1, use_cpu=True, prediction_loss_only=True)
    loss = Trainer(tiny.load(), arguments, lambda examples: examples[0]).evaluate([example])["eval_loss"]
    assert loss == pytest.approx(tiny.model(**example).loss.item(), abs=1e-5)
