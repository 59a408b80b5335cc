import json
from functools import partial
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

import polyvlm
from polyvlm import Chat, predict
from polyvlm.inference.constraints import grammar_of
from polyvlm.utils.defaults import DEFAULT_MODEL

from ..helpers import image, pil_image, user

LABELS = ["cat", "category 7", 'a "dog"', "k\xf6ln\\"]


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.mark.slow
def test_every_family_keeps_to_a_schema_and_to_choices(tiny):
    examples = tiny.conversations()[2:4]
    for prediction in predict(tiny.model, tiny.processor, examples, schema=Pet, max_new_tokens=400):
        assert prediction.finish_reason == "stop"
        Pet.model_validate_json(prediction.text)
    torch.manual_seed(0)
    labels = {one.text for one in predict(tiny.model, tiny.processor, examples * 4, choices=LABELS, temperature=50.0)}
    assert len(labels) > 1
    assert labels <= set(LABELS)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"min_new_tokens": 99}], ids=str
)
def test_other_ways_of_decoding(minicpm, options):
    examples = [[user('{"kind": "cow", "legs": 99}')], [user(image(30, 20), "Which?")]]
    for prediction in predict(minicpm.model, minicpm.processor, examples, schema=Pet, **options):
        Pet.model_validate_json(prediction.text)


def test_chat(minicpm):
    chat = Chat(minicpm.model, minicpm.processor)
    [expected] = predict(minicpm.model, minicpm.processor, [[user("Which?")]], schema=Pet)
    assert chat.send("Which?", schema=Pet.model_json_schema(), do_sample=False) == expected.text
    assert "".join(chat.stream("And?", choices=LABELS)) in LABELS
    with pytest.warns(UserWarning, match="cut off"):
        chat.send("Again?", schema=Pet, max_new_tokens=2)
    assert chat.finish_reason == "length"


LOOK_AHEAD = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^(?=a)b$"}}}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            {"type": "object", "properties": {"items": {"items": LOOK_AHEAD}}},
            "in `items.code`: the pattern.*look-ahead",
        ),
        ({"const": "x" * 10**6}, "more than 1,000,000 characters"),
        ({"$ref": "#"}, "no JSON follows it"),
        slow({"type": "object", "required": [f"p{n}" for n in range(50_000)]}, "too complex"),
        slow({"allOf": [{"type": "integer", "multipleOf": n} for n in (9973, 9967, 9949, 9941)]}, "too complex"),
    ],
    ids=["pattern", "long", "circular", "overflows the stack", "never ends"],
)
def test_a_schema_that_llguidance_cannot_take_is_refused(schema, cause):
    with pytest.raises(polyvlm.InputError, match=cause):
        grammar_of(schema, None)


@pytest.mark.demo
def test_a_hundred_replies_of_the_released_model_are_valid():
    short = {"type": "string", "maxLength": 30}
    fields = [
        {"digit": {"type": "integer", "minimum": 0, "maximum": 9}, "ink": {"enum": ["black", "blue"]}},
        {"caption": short, "sure": {"type": "boolean"}},
        {"tags": {"type": "array", "items": short, "minItems": 1, "maxItems": 2}},
        {"date": {"type": "string", "format": "date"}, "pet": {"anyOf": [Pet.model_json_schema(), {"type": "null"}]}},
    ]
    model, processor = polyvlm.load(DEFAULT_MODEL, dtype="float32")
    small = {"do_image_splitting": False, "size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 192}}
    examples = [{"image": pil_image(60, 40, seed), "prompt": "Describe this as JSON."} for seed in range(25)]
    torch.manual_seed(0)
    ended = 0
    for properties in fields:
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        options = {"schema": schema, "temperature": 1.0, "max_new_tokens": 200, "batch_size": 25}
        for prediction in predict(model, processor, examples, processor_kwargs=small, **options):
            ended += prediction.finish_reason == "stop"
            jsonschema.validate(json.loads(prediction.text), schema, format_checker=jsonschema.FormatChecker())
    assert ended == 100
