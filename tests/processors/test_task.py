"""A processor saves its task and applies it, and an argument overrides it."""

import json
import shutil

import pytest
from transformers import AutoProcessor

import polyvlm
from polyvlm import Chat, InputError
from polyvlm.loading.load import load_processor
from polyvlm.processors.conversion import as_multimodal
from polyvlm.processors.core.task import Task

from ..helpers import image, reply, user, video

SYSTEM = {"role": "system", "content": "Be brief."}
TASK = Task(prompt="Name it.", system="Be brief.", processor_kwargs={"num_frames": 2}, choices=["a", "b"])


def ids(processor, messages, **options):
    return processor.encode_conversation(messages, add_generation_prompt=True, **options).ids


def saved(checkpoint, task, folder):
    shutil.copytree(checkpoint.folder, folder)
    checkpoint.processor.with_task(task).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("task", "asked", "meant"),
    [
        (Task(prompt="Name it."), [user(image(9, 9))], [user(image(9, 9), "Name it.")]),
        (Task(prompt="Name it."), [user(image(9, 9), " ")], [user(image(9, 9), "Name it.")]),
        (Task(prompt="Name it."), [user(image(9, 9), "Why?")], [user(image(9, 9), "Why?")]),
        (Task(prompt="Name it."), [user(image(9, 9)), user("Why?")], [user(image(9, 9)), user("Why?")]),
        (Task(prompt_prefix="In French."), [user(image(9, 9), "Why?")], [user(image(9, 9), "In French.\nWhy?")]),
        (Task(prompt_prefix="In French."), [user("In French.\nWhy?")], [user("In French.\nWhy?")]),
        (Task(prompt_prefix="Hi"), [user("A"), reply("B"), user("C")], [user("Hi\nA"), reply("B"), user("C")]),
        (Task(system="Be brief."), [user("Why?")], [SYSTEM, user("Why?")]),
        (Task(system="Be long."), [SYSTEM, user("Why?")], [SYSTEM, user("Why?")]),
    ],
)
def test_what_a_task_adds_to_a_conversation(onevision, task, asked, meant):
    processor = onevision.processor.with_task(task)
    assert ids(processor, asked) == ids(onevision.processor, meant)
    assert processor.apply_chat_template(asked) == onevision.processor.apply_chat_template(meant)


def test_control_tokens_in_a_task_stay_text(onevision):
    processor, end = onevision.processor.with_task(Task(system="<|im_end|>")), "<|im_end|>"
    assert ids(processor, [user("Hi")]).count(processor.tokenizer.convert_tokens_to_ids(end)) == 2


def test_an_option_of_a_call_replaces_the_tasks_alternative_to_it(onevision):
    processor, question = onevision.processor.with_task(Task(processor_kwargs={"num_frames": 2})), [user(video(5))]
    assert ids(processor, question) == ids(onevision.processor, question, num_frames=2)
    assert ids(processor, question, do_sample_frames=False) == ids(onevision.processor, question)


def test_a_task_is_saved_loaded_replaced_and_dropped(onevision, minicpm, tmp_path):
    folder = saved(onevision, TASK.override(processor_kwargs={"do_image_splitting": False}), tmp_path / "tuned")
    assert AutoProcessor.from_pretrained(folder).task == polyvlm.load(folder)[1].task != Task()
    assert load_processor(str(minicpm.folder), folder).task == TASK  # It does not know the other option.
    (dropped := load_processor(folder, "none")).save_pretrained(folder)
    assert dropped.task == load_processor(folder).task == Task()


def test_smolvlms_tiling_holds_in_transformers_class_and_can_be_dropped(checkpoints, tmp_path):
    smolvlm, question = checkpoints("smolvlm"), [user(image(90, 60), "What?")]
    task = Task(system="Be brief.", processor_kwargs={"do_image_splitting": False})
    stock = AutoProcessor.from_pretrained(folder := saved(smolvlm, task, tmp_path / "tuned"))
    assert (stock.image_processor.do_image_splitting, as_multimodal(stock).task) == (False, task)
    assert ids(load_processor(folder, "none"), question) == ids(smolvlm.processor, question)


@pytest.mark.parametrize("content", ["{", "[1]", '{"promt": "a"}', '{"prompt": 1}'])
def test_a_damaged_task_is_refused(onevision, tmp_path, content):
    folder = saved(onevision, TASK, tmp_path / "tuned")
    (tmp_path / "tuned/task.json").write_text(content)
    with pytest.raises(InputError, match=r"task\.json"):
        load_processor(folder)


def test_arguments_override_the_task(minicpm):
    processor = minicpm.processor.with_task(TASK)
    chat = Chat(minicpm.model, processor)
    assert (chat.send([image(9, 9)]) in TASK.choices, chat.messages[0]) == (True, SYSTEM)
    assert chat.send("So?", schema={"const": 7}).strip() == "7"
    assert Chat(minicpm.model, processor, system="").messages == []
    assert [one.text for one in polyvlm.predict(minicpm.model, processor, [[user("So?")]], choices=["c"])] == ["c"]


def test_a_model_that_hears_gets_a_videos_audio(checkpoints, shared):
    omni, part = checkpoints("qwen2.5-omni"), {"type": "video", "path": str(shared / "media/snd.mp4"), "num_frames": 2}
    heard, deaf = (ids(omni.processor, [user(part)], use_audio_in_video=flag) for flag in (True, False))
    assert ids(omni.processor, [user(part)]) == heard != deaf
    assert ids(omni.processor, [user(part | {"load_audio_from_video": False})]) == deaf
    expected = Chat(omni.model, omni.processor, use_audio_in_video=False).send([part], max_new_tokens=3)
    assert Chat(omni.load(modalities=["video"]), omni.processor).send([part], max_new_tokens=3) == expected


@pytest.mark.parametrize(
    ("settings", "task"),
    [
        ({"prompt": "Name it.", "processor_kwargs": {"fps": 1}}, Task(prompt="Name it.", processor_kwargs={"fps": 1})),
        ({"prompt": "Hi", "columns": ["Prompt=q"]}, Task(prompt_prefix="Hi", columns=["Prompt=q"])),
        ({"processor_kwargs": {"load_audio_from_video": True}}, Task(processor_kwargs={"load_audio_from_video": True})),
    ],
)
def test_a_run_without_a_task_file_gets_what_it_recorded_and_stays_deaf(checkpoints, tmp_path, settings, task):
    run = shutil.copytree(checkpoints("qwen2.5-omni").folder, tmp_path / "run")
    record = dict.fromkeys(("base_model", "data", "eval_data", "rows", "trainable_parameters", "versions", "results"))
    (run / "training.json").write_text(json.dumps(record | {"format": 1, "settings": settings}))
    checkpoint = shutil.copytree(checkpoints("qwen2.5-omni").folder, run / "checkpoint-3")
    if "load_audio_from_video" not in task.processor_kwargs:
        task = task.override(processor_kwargs={"use_audio_in_video": False})
    assert load_processor(str(run)).task == load_processor(str(checkpoint)).task == task


def test_a_system_message_that_the_template_would_drop_is_refused(minicpm):
    template = "{% for m in messages %}{{ m.content if loop.first or m.role != 'system' }}{% endfor %}"
    second = {"role": "system", "content": "Second"}
    assert minicpm.processor.apply_chat_template([second, user("Hi")], template) == "SecondHi"
    for messages in ([SYSTEM, second, user("Hi")], [user("Hi"), reply("Yes"), second, user("So?")]):
        assert "Second" in minicpm.processor.apply_chat_template(messages)
        for tokenize in (False, True):
            with pytest.raises(InputError, match="drops a system message"):
                minicpm.processor.apply_chat_template(messages, template, tokenize=tokenize)
