"""What clients see of the scheduler and of the cache."""

import httpx

from polyvlm import Chat

from ..helpers import count_calls, reply
from .common import about, ask, png, serving, text

ENDLESS = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 50_000}}}
MARKS = {"type": "json_schema", "json_schema": {"schema": {"const": "!!"}}}


def test_a_short_request_is_answered_while_a_long_reply_has_the_only_place(minicpm):
    expected = Chat(minicpm.model, minicpm.processor).send("Hi", do_sample=False, max_new_tokens=6)
    with (
        serving(minicpm.folder, batch_size=1) as client,
        ask(client, "So?", stream=True, max_tokens=4096, response_format=ENDLESS) as chunks,
    ):
        next(chunks), next(chunks)
        assert text(client, "Hi") == expected
        assert httpx.get(f"{client.url}/health").json() == {"status": "ok", "waiting": 0, "running": 1}


def test_only_a_follow_up_to_the_same_model_gets_a_prefix(adapter):
    question = {"role": "user", "content": about(png())}
    with serving(adapter) as client:
        model = client.engine.model
        encoded, embedded = count_calls(model.get_encoder("image")), count_calls(model.get_input_embeddings())
        first = text(client, None, messages=[question], response_format=MARKS, max_tokens=60)

        def work(name, *messages):
            """Whether the image was encoded, and whether the whole prompt was read."""
            encoded.clear(), embedded.clear()
            answer = ask(client, None, model=name, messages=messages)
            return bool(encoded), embedded[0].shape[1] == answer.usage.prompt_tokens

        follow_up = [question, reply(first), {"role": "user", "content": "Why?"}]
        assert work("tiny", *follow_up) == (False, False)
        assert work("base", *follow_up) == (True, True)  # This adapter changes the encoder too.
        other = {"role": "user", "content": [about(png())[0], {"type": "text", "text": "What is that?"}]}
        assert work("tiny", other, *follow_up[1:]) == (False, True)


def test_without_a_cache_each_request_encodes_its_image(minicpm):
    with serving(minicpm.folder, cache_mb=0) as client:
        encoded = count_calls(client.engine.model.get_encoder("image"))
        assert text(client, about(png())) == text(client, about(png()))
    assert len(encoded) == 2
