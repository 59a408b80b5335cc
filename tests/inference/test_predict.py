import itertools

import datasets
import pytest
import torch

from polyvlm import Chat, InputError, predict, read_dataset

from ..helpers import GREEDY, image, pil_image, reply, user

QUESTIONS = [[user("Count" + " on" * (count * 7 % 5), str(count))] for count in range(9)]


def texts(tiny, examples, **options):
    return [one.error or one.text for one in predict(tiny.model, tiny.processor, examples, **GREEDY | options)]


def alone(tiny, conversation, **options):
    inputs = tiny.inputs(conversation)
    ids = tiny.model.generate(**inputs, **GREEDY | options)[0, inputs["input_ids"].shape[1] :]
    return tiny.processor.text_encoder().decode_reply(ids.tolist())


def watch_batches(monkeypatch, model, fail=lambda inputs: None):
    sizes, generate = [], model.generate

    def watched(**inputs):
        sizes.append(len(inputs["input_ids"]))
        fail(inputs)
        return generate(**inputs)

    monkeypatch.setattr(model, "generate", watched)
    return sizes


def test_a_batched_prediction_is_the_solo_one(tiny, monkeypatch):
    expected = [alone(tiny, conversation, repetition_penalty=1.5) for conversation in tiny.conversations()]
    monkeypatch.setattr("polyvlm.inference.runner._CHEAP_PADDING", 10**6)
    sizes = watch_batches(monkeypatch, tiny.model)
    assert texts(tiny, tiny.conversations(), repetition_penalty=1.5) == expected
    assert sizes == [len(expected)]
    assert len(set(expected)) > 1


def test_replies_that_end_at_different_times(minicpm):
    inputs = minicpm.inputs(QUESTIONS[1])
    stop = minicpm.model.generate(**inputs, **GREEDY)[0, -4].item()
    options = {"eos_token_id": stop, "max_new_tokens": 5}
    conversations = [*minicpm.conversations(), QUESTIONS[1]]
    batched, solo = (
        list(predict(minicpm.model, minicpm.processor, conversations, batch_size=n, **options)) for n in (9, 1)
    )
    assert [(one.text, one.finish_reason) for one in batched] == [(one.text, one.finish_reason) for one in solo]
    assert {one.finish_reason for one in batched} == {"stop", "length"}


def test_the_reference_is_not_shown(minicpm):
    question = [user(image(40, 30), "Which?"), reply("This."), user("Why?")]
    examples = [{"messages": [*question, reply("Because.")]}, {"messages": question}]
    assert texts(minicpm, examples) == [alone(minicpm, question)] * 2


def test_every_form_of_examples(minicpm, tmp_path):
    pil_image(40, 30).save(path := tmp_path / "a.png")
    (tmp_path / "t.csv").write_text("Photo,Question,Answer\na.png,Which?,007\n")
    row = {"photo": str(path), "question": "Which?"}
    table = datasets.Dataset.from_list([row]).cast_column("photo", datasets.Image())
    read = read_dataset(tmp_path / "t.csv")
    forms = [tmp_path / "t.csv", [str(tmp_path / "t.csv")], read, read[:1], [row], iter([row]), table]
    expected = [alone(minicpm, [user(image(40, 30), "Which?")])]
    assert [texts(minicpm, form) for form in (*forms, table.to_iterable_dataset())] == [expected] * 8
    assert texts(minicpm, []) == []


def test_bad_examples_leave_the_others_alone(minicpm, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    bad = [{"prompt": "?", "image": "gone.png"}, 7, {"prompt": "?", "image": str(tmp_path / "cut.png")}]
    predictions = list(predict(minicpm.model, minicpm.processor, [*bad, QUESTIONS[0]], **GREEDY))
    for index, cause in enumerate(["no such file", "must be an object", "cut.png"]):
        assert predictions[index].text is None
        assert predictions[index].error.startswith(f"example {index}: ")
        assert cause in predictions[index].error
    assert (predictions[3].text, predictions[3].error) == (alone(minicpm, QUESTIONS[0]), None)


def test_batches_are_of_similar_length(minicpm, monkeypatch):
    sizes = watch_batches(monkeypatch, minicpm.model)
    texts(minicpm, [[user("a b " * count)] for count in (200, 1, 201, 2, 202, 3, 4)], batch_size=8)
    assert sizes == [3, 4]


def test_out_of_memory_halves_the_batch_for_good(minicpm, monkeypatch):
    examples = [*([user(f"Is it {digit}?")] for digit in range(8)), [user("long " * 200)]]
    expected = texts(minicpm, examples[:8])

    def fail(inputs):
        if len(inputs["input_ids"]) > 2 or inputs["input_ids"].shape[1] > 150:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    sizes = watch_batches(monkeypatch, minicpm.model, fail)
    *found, last = texts(minicpm, examples, batch_size=8)
    assert (found, sizes) == (expected, [8, 4, 2, 2, 2, 2, 1])
    assert last.startswith("example 8: ")
    assert "run out of memory, even alone" in last


def test_another_failure_is_raised(minicpm, monkeypatch):
    watch_batches(monkeypatch, minicpm.model, lambda inputs: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError, match="size"):
        texts(minicpm, QUESTIONS)


def test_an_endless_iterator_is_read_only_as_needed(minicpm):
    numbers = itertools.count()
    examples = ({"prompt": f"Is it {number}?"} for number in numbers)
    next(predict(minicpm.model, minicpm.processor, examples, batch_size=2, max_new_tokens=1))
    assert next(numbers) == 8


def test_a_model_in_training_is_asked_without_dropout_and_stays_in_training(minicpm):
    model = minicpm.load().train()
    for layer in model.get_decoder().layers:
        layer.self_attn.attention_dropout = 0.9
    model.generation_config.do_sample = True
    found = [one.text for one in predict(model, minicpm.processor, QUESTIONS, max_new_tokens=5, min_new_tokens=5)]
    assert found == texts(minicpm, QUESTIONS)
    assert all(module.training for module in model.modules())


def chain_of_references(count):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "integer"}}}


def test_the_longest_chain_of_references_that_is_allowed_is_enforced(minicpm):
    [found] = predict(
        minicpm.model, minicpm.processor, QUESTIONS[:1], schema=chain_of_references(249), max_new_tokens=2
    )
    assert found.text.startswith("[")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"max_length": 9}, "max_new_tokens"),
        ({"num_return_sequences": 2}, "one reply"),
        ({"processor_kwargs": {"fsp": 1}}, "fsp"),
        ({"choices": "a,b"}, "list of texts"),
        ({"choices": ["a"], "schema": {}}, "does not go with"),
        ({"choices": ["a"], "processor_kwargs": {"enable_thinking": True}}, "reasoning"),
        ({"schema": {"total": "number"}}, "no `type`"),
        ({"schema": {"type": str}}, "not JSON"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "string", "pattern": "^(?!a)b"}}, r"\(\?!a\)b/ is refused: look-around.* not supported\)"),
        ({"schema": chain_of_references(5000)}, "too complex"),
    ],
)
def test_bad_options_are_refused_at_once(minicpm, options, cause):
    with pytest.raises(InputError, match=cause):
        predict(minicpm.model, minicpm.processor, QUESTIONS, **options)


def test_chat_says_how_its_reply_ended(minicpm):
    chat = Chat(minicpm.model, minicpm.processor)
    chat.send("Hi", **GREEDY)
    assert chat.finish_reason == "length"
    chat.send("Hi", choices=["a"])
    assert chat.finish_reason == "stop"
