import json
import math

import pytest

from polyvlm.inference.confidence import TokenLogprob, confidence_of

FORCED = 1e-6  # The model wanted something else, and the schema allowed only this.


def token(text, probability=FORCED, others=None):
    """`others` are the probabilities of other tokens at its position."""
    text = text.encode() if isinstance(text, str) else text
    top = [token(other, share) for other, share in (others or {}).items()]
    own = TokenLogprob(text, math.log(probability))
    return own._replace(top_logprobs=[own, *top])


def confidence(*pieces, names=("a",)):
    tokens = [token(*piece) if isinstance(piece, tuple) else token(piece) for piece in pieces]
    return confidence_of(tokens, {"type": "object", "properties": dict.fromkeys(names, True)} if names else {})


def test_each_field_has_its_own_tokens_and_no_forced_ones():
    pieces = ['{"', "a", '":', ' "', ("Te", 0.9), ("a", 0.8), ('",', 0.5), ' "', "b", '":', " ", ("7", 0.6), ("}", 0.7)]
    found = confidence(*pieces, "", names="ab")
    assert found["field_confidence"] == pytest.approx({"a": 0.9 * 0.8 * 0.5, "b": 0.6 * 0.7})
    assert found["confidence"] == pytest.approx(0.9 * 0.8 * 0.5 * 0.6 * 0.7)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        # A value that an enum or a pattern forced.
        ([' "', ("cat", FORCED, {"dog": 0.99}), ('"}', 1)], FORCED),
        ([' "', ("cat", 1), ('"}', 0.1, {"fish": 0.9})], 0.1),
        # Tokens that end the value in the same place count together.
        ([' "', ("x", 1), ('"}', 0.1, {'",': 0.5, '"': 0.2, '."': 0.15}), ""], 0.8),
        ([' "', ("x", 1), ('."', 0.1, {'.",': 0.5, '"': 0.2, ".": 0.1}), "}"], 0.6),
        ([" ", ("1", 1), ("}", 0.1, {",": 0.3, "\n": 0.2, "0": 0.2, ".": 0.1})], 0.6),
        ([(" true", 0.3, {"true": 0.4, " false": 0.2}), "}"], 0.7),
        # A token that straddles the value's start, or holds all of it.
        ([(' "$', 0.5), ("5", 0.8), ('"}', 1)], 0.4),
        ([(' ""}', 0.5)], 0.5),
        # Only `null` speaks against an opening quote.
        ([(' "', 0.6, {" null": 0.3, " 9": 0.1}), ("x", 1), ('"}', 1)], 0.7),
        ([(" null", 0.3, {' "': 0.6}), "}"], 0.3),
        # The model meant 1,250.
        ([" ", ("1", 1), (",", 1), (' "', FORCED, {"250": 0.9}), 'z": null}'], 0.1),
        # An escaped quote ends nothing, and a character may take several tokens.
        ([' "', ('\\"', 0.9), ("}", 0.8), (b"\xc3", 0.7), (b"\xa9", 0.6), ("\\\\", 0.5), ('"}', 1)], 0.1512),
        # Nested values, with the decisions to go on and to stop.
        ([" [", '{"', "b", '": ', ("1", 0.9), ("}", 1), (",", 0.8), " ", ("2", 0.7), ("]", 0.6), "}"], 0.3024),
        ([" {", '"a": ', ("[]", 0.5), ', "b":', " {", ("}", 0.4), "}", "}"], 0.2),
    ],
)
def test_the_tokens_that_bear_on_a_value(pieces, expected):
    assert confidence('{"a":', *pieces)["field_confidence"]["a"] == pytest.approx(expected)


def test_an_absent_field_is_as_sure_as_what_stands_in_its_place():
    found = confidence('{"', ("b", 0.5), ('":', 0.8), (" true", 0.9), ("}", 0.3), names="abcd")
    assert found["field_confidence"] == pytest.approx({"a": 0.4, "b": 0.9, "c": 0.3, "d": 0.3})
    assert found["confidence"] == pytest.approx(0.4 * 0.9 * 0.3)


def test_keys_are_decoded_and_may_be_the_models_own():
    found = confidence('{"\\u00e9": ', ("true", 0.9), ', "stra\xdfe": ', ("false", 0.8), "}", names=())
    assert found["field_confidence"] == pytest.approx({"\xe9": 0.9, "stra\xdfe": 0.8})


def test_a_reply_that_is_cut_off_anywhere_is_sure_only_of_its_finished_fields():
    text = '{"a": "x\\"", "b": [1, {"c": 2}], "c": 12}'
    ends = {"a": text.index(', "b"'), "b": text.index(', "c"'), "c": len(text)}
    for length in range(len(text) + 1):
        found = confidence(*((character, 1) for character in text[:length]), names="abc")
        assert found["field_confidence"] == {name: float(length >= end) for name, end in ends.items()}
        assert found["confidence"] == (length == len(text))


def test_a_reply_that_is_no_object_has_no_fields():
    pieces = ['["', ("x", 0.9), ('"', 0.8), ("]", 0.5), ""]
    assert confidence(*pieces, names=()) == {"confidence": pytest.approx(0.36)}
    assert confidence(("4", 0.9), ("", 0.5), names=()) == {"confidence": pytest.approx(0.45)}


def test_a_server_that_ignores_the_schema():
    assert confidence("```json\n", '{"a": ', ("true", 0.9), "}", "\n```")["confidence"] == pytest.approx(0.9)
    assert confidence(("Sorry", 1)) == {"confidence": 0, "field_confidence": {"a": 0}}


def test_plain_text_has_the_probability_of_all_its_tokens():
    assert confidence_of([token("Hi", 0.5), token("", 0.4)]) == {"confidence": pytest.approx(0.2)}


@pytest.mark.parametrize("schema", [None, {"type": "object"}])
@pytest.mark.parametrize("logprob", [math.nan, -math.inf])
def test_a_broken_probability_is_zero(schema, logprob):
    found = confidence_of([token('{"a": "', 1), TokenLogprob(b"x", logprob), token('"}', 1)], schema)
    assert json.loads(json.dumps(found, allow_nan=False))["confidence"] == 0
