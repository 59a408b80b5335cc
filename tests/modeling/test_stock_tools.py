"""transformers' trainers, pipeline and assisted generation, on our models."""

import pytest
import torch
import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

from polyvlm import ChatCollator, InputError

from ..helpers import GREEDY, assert_close, reply

QUIET = {"use_cpu": True, "disable_tqdm": True}


def test_predict_with_generate_answers_the_prompt_alone(tiny, tmp_path):
    arguments = Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, per_device_eval_batch_size=4, **QUIET)
    collator = ChatCollator(tiny.processor, match_inference=True)
    trainer = Seq2SeqTrainer(tiny.load(), arguments, collator, processing_class=tiny.processor)
    options = {"enable_thinking": False} if tiny.spec.name.startswith("intern") else {}
    examples = [example | {"chat_template_kwargs": options} for example in tiny.training_examples()]
    predictions = trainer.predict(examples, **GREEDY).predictions
    expected = tiny.model.generate(**tiny.inputs(tiny.conversations(), **options), **GREEDY)[
        :, -GREEDY["max_new_tokens"] :
    ]
    assert predictions[:, : expected.shape[1]].tolist() == expected.tolist()


def test_generate_refuses_labels_that_hide_where_the_reply_starts(onevision):
    examples = onevision.training_examples()
    batch = ChatCollator(onevision.processor)(examples[3:4])
    for inputs in (ChatCollator(onevision.processor, packing=True)(examples), {**batch, "labels": batch.input_ids}):
        with pytest.raises(InputError, match="predict_with_generate"):
            onevision.model.generate(**inputs, **GREEDY)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minicpm-v-4.0", "deepseek-v4-vision", "qwen2.5-omni"])
def test_trainer_resumes_a_full_fine_tune(checkpoints, name, tmp_path):
    tiny = checkpoints(name)
    examples = [{"messages": [*chat, reply("Yes")]} for chat in tiny.conversations()[2:4]]

    def train(**resume):
        arguments = TrainingArguments(tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, **QUIET)
        trainer = Trainer(tiny.load(), arguments, ChatCollator(tiny.processor), examples)
        trainer.train(**resume)
        return trainer.model.state_dict()

    unbroken = train()
    assert_close(train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), unbroken, 0)


def test_the_pipeline_batches_chats_with_and_without_media(tiny):
    pipe = transformers.pipeline("image-text-to-text", model=tiny.load(), processor=tiny.processor, device="cpu")
    chats = [tiny.conversations()[index] for index in (3, 0, 2, 3)]
    results = pipe(text=chats, batch_size=3, return_tensors=True, generate_kwargs=dict(GREEDY))
    expected = tiny.model.generate(**tiny.inputs(chats), **GREEDY)[:, -GREEDY["max_new_tokens"] :]
    assert [result["generated_token_ids"][-expected.shape[1] :].tolist() for [result] in results] == expected.tolist()


def test_an_assistant_model_drafts_from_the_media(tiny):
    drafter, drafts = tiny.load(), []
    drafter.register_forward_hook(lambda module, args, output: drafts.append(output.logits[:, -1]))
    inputs = tiny.inputs(tiny.conversations()[-1])
    output = tiny.model.generate(**inputs, **GREEDY, assistant_model=drafter)
    assert output.equal(tiny.model.generate(**inputs, **GREEDY))
    assert_close(drafts[0], tiny.model(**inputs).logits[:, -1])


def test_an_assistant_model_that_cannot_see_is_named_and_changes_no_token(onevision):
    drafter = transformers.AutoModelForCausalLM.from_config(onevision.model.config.text_config, dtype=torch.float32)
    inputs = onevision.inputs(onevision.conversations()[0])
    with pytest.warns(UserWarning, match="`assistant_model` drafts without the media"):
        output = onevision.model.generate(**inputs, **GREEDY, assistant_model=drafter)
    assert output.equal(onevision.model.generate(**inputs, **GREEDY))
