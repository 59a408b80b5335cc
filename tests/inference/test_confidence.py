"""A confidence is what a plain forward pass gives, however the reply was generated."""

import json
import math

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import polyvlm
from polyvlm import Chat, predict
from polyvlm.cli.main import main
from polyvlm.inference.choices import NEGLIGIBLE
from polyvlm.inference.prompts import matching_processor
from polyvlm.inference.runner import Runner

from ..helpers import assert_close, count_calls, image, read_lines, reply, user

QUESTIONS = [[user(image(90, 60, 1), "What is this?")], [user("Just text, and a little longer than the rest.")]]
# They share their first tokens, and one is the start of another. Their lengths are alike, so that several matter.
LABELS = ["ca", "cab", "cot", "co", "do", "\xf6", '"\\']
PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "tame": {"const": True}},
    "required": ["kind", "tame"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


class Plain:
    """Forward passes over a whole prompt and reply, without a batch, a cache or features."""

    def __init__(self, model, processor):
        self.model, self.processor = model, matching_processor(processor, model)
        prompt = self.prompt(QUESTIONS[0])
        self.stop_ids = Runner(model, self.processor, 1, {}).request(prompt, None).stop_ids
        self.placeholders = list({token for token, kind in zip(prompt.ids, prompt.token_types, strict=True) if kind})

    def prompt(self, question, **options):
        return self.processor.encode_conversation(question, add_generation_prompt=True, **options)

    @torch.no_grad()
    def logprobs(self, prompt, ids):
        """Those of `ids`, and the distribution at each of them and after the last."""
        logits = self.model(**self.processor.collate([prompt.extended(ids)], "left")).logits
        rows = logits[0, -len(ids) - 1 :].float().log_softmax(-1)
        return rows[range(len(ids)), ids], rows

    def generated(self, question, **options):
        prompt = self.prompt(question)
        output = self.model.generate(**self.processor.collate([prompt], "left"), do_sample=False, **options)
        return self.logprobs(prompt, output[0, len(prompt.ids) :].tolist())[0].sum().item()

    def choice(self, question, label):
        """In the tokens that training would teach."""
        options = {"for_training": True, "match_inference": True, "enable_thinking": False}
        prompt = self.prompt(question, enable_thinking=False)
        ids = self.processor.encode_conversation([*question, reply(label)], **options).ids[len(prompt.ids) :]
        ids = ids[: min(ids.index(stop) for stop in self.stop_ids if stop in ids)]
        own, rows = self.logprobs(prompt, ids)
        return own.sum() + rows[-1, self.stop_ids].logsumexp(0)

    def probabilities(self, question, labels):
        shares = torch.stack([self.choice(question, label) for label in labels]).softmax(0)
        return dict(zip(labels, shares.tolist(), strict=True))

    def fields(self, question, text):
        """For a reply to `PET`, with a tokenizer that has a token for each byte."""
        ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        own, rows = self.logprobs(self.prompt(question, enable_thinking=False), ids)
        kind, tame = text.index(':"') + 2, text.index("true")
        null = self.processor.tokenizer.convert_tokens_to_ids("n")
        not_null = 1 - rows[kind - 1, null].exp() * (null in rows[kind - 1].topk(10).indices)
        return {"kind": (own[kind : kind + 4].sum() + not_null.log()).item(), "tame": own[tame:-1].sum().item()}


def logs(values):
    return {name: math.log(value) for name, value in values.items()}


def assert_plain(model, processor, plain=None):
    """Text and choices, alone and in a batch."""
    plain = plain or Plain(model, processor)
    # A stock model's forward pass fails on a placeholder in the reply.
    options = {"max_new_tokens": 3, "suppress_tokens": plain.placeholders}
    texts = [plain.generated(question, eos_token_id=plain.stop_ids, **options) for question in QUESTIONS]
    shares = [plain.probabilities(question, LABELS) for question in QUESTIONS]
    for size in (1, 2):
        predictions = predict(model, processor, QUESTIONS, batch_size=size, **options)
        assert_close([math.log(one.confidence) for one in predictions], texts)
        predictions = list(predict(model, processor, QUESTIONS, batch_size=size, choices=LABELS))
        assert_close([one.probabilities for one in predictions], shares)
        for one in predictions:
            assert sum(one.probabilities.values()) == pytest.approx(1, abs=1e-12)
            assert one.confidence == one.probabilities[one.text] == max(one.probabilities.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-omni", "deepseek-v4-vision", "intern-s1-mini", "minicpm-v-2.0"])
def test_families_with_their_own_positions_caches_or_tokenizers(checkpoints, name):
    assert_plain(checkpoints(name).model, checkpoints(name).processor)


def test_a_family_whose_replies_begin_with_a_space(checkpoints):
    assert_plain(checkpoints("smolvlm").model, checkpoints("smolvlm").processor)


@pytest.mark.slow
def test_a_quantized_model(onevision):
    assert_plain(*polyvlm.load(onevision.folder, dtype="float32", quantize="4bit"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "virtual tokens"],
)
def test_an_adapter(onevision, config):
    assert_plain(get_peft_model(onevision.load(), config).eval(), onevision.processor)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error:The model decodes without")
def test_fields_alone_in_a_batch_and_compiled(onevision, compile, request):
    plain, model = Plain(onevision.model, onevision.processor), onevision.model
    if compile:
        request.getfixturevalue("needs_compiler")
        model = polyvlm.load(onevision.folder, dtype="float32", compile=True)[0]
        assert model.compiled_steps
        assert_plain(model, onevision.processor, plain)
    for size in (1, 2):
        predictions = predict(model, onevision.processor, QUESTIONS, schema=PET, batch_size=size)
        for question, one in zip(QUESTIONS, predictions, strict=True):
            expected = plain.fields(question, one.text)
            assert_close(logs(one.field_confidence), expected)
            assert_close(math.log(one.confidence), sum(expected.values()))
            assert one.field_confidence["tame"] < 0.01  # The schema left the model no other value.
            assert one.probabilities is None


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"forced_eos_token_id": 7},
        {"min_new_tokens": 3, "no_repeat_ngram_size": 1, "repetition_penalty": 2.0, "suppress_tokens": [*range(99)]},
        {"sequence_bias": [[[33], 50.0]], "begin_suppress_tokens": [33], "bad_words_ids": [[33, 33]]},
        {"logits_processor": [lambda _, scores: scores.mul_(-9)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_option_changes_the_probability_of_a_reply(onevision, options):
    model, options = onevision.load(), options | {"max_new_tokens": 3}
    expected = [Plain(model, onevision.processor).generated(question, **options) for question in QUESTIONS]
    encoded = count_calls(model.get_encoder("image"))
    assert_close(
        [math.log(one.confidence) for one in predict(model, onevision.processor, QUESTIONS, **options)], expected
    )
    assert len(encoded) == 1


def test_neither_does_the_checkpoints_generation_config(onevision):
    model = onevision.load()
    model.generation_config.update(suppress_tokens=[*range(99)], max_new_tokens=3)
    [prediction] = predict(model, onevision.processor, QUESTIONS[1:])
    assert_close(math.log(prediction.confidence), Plain(model, onevision.processor).generated(QUESTIONS[1]))


def test_padding_after_a_stop_string_does_not_count(onevision):
    options = {"max_new_tokens": 6, "suppress_tokens": [*range(94, 256)]}  # That leaves printable characters.
    [first] = predict(onevision.model, onevision.processor, QUESTIONS[:1], **options)
    options["stop_strings"] = [first.text[1]]
    solo, batched = (
        list(predict(onevision.model, onevision.processor, QUESTIONS, batch_size=n, **options)) for n in (1, 2)
    )
    assert len(solo[0].text) != len(solo[1].text)
    assert_close(*([math.log(one.confidence) for one in predictions] for predictions in (solo, batched)))


def test_sampled_replies(onevision):
    plain, model, processor = Plain(onevision.model, onevision.processor), onevision.model, onevision.processor
    torch.manual_seed(0)
    for one in predict(model, processor, QUESTIONS[:1] * 2, schema=PET, temperature=9.0):
        assert_close(logs(one.field_confidence), plain.fields(QUESTIONS[0], one.text))
    predictions = list(predict(model, processor, QUESTIONS[:1] * 8, choices=LABELS, temperature=50.0))
    assert len({one.text for one in predictions}) > 1
    assert_close([one.probabilities for one in predictions], [plain.probabilities(QUESTIONS[0], LABELS)] * 8)
    assert all(one.confidence == one.probabilities[one.text] for one in predictions)


@pytest.mark.slow
def test_many_choices_cost_one_prompt_and_few_of_their_tokens(onevision):
    model, labels = onevision.load(), [f"{letter}{number}" for letter in "abcdefghij" for number in range(12)]
    bias = torch.zeros(model.config.get_text_config().vocab_size)  # It makes the model as decided as a tuned one.
    bias[onevision.processor.tokenizer.encode("ab13<|im_end|>", add_special_tokens=False)] = 16
    model.get_output_embeddings().register_forward_hook(lambda *arguments: arguments[-1] + bias)
    encoded, read = count_calls(model.get_encoder("image")), count_calls(model.get_output_embeddings())
    [prediction] = predict(model, onevision.processor, QUESTIONS[:1], choices=labels)
    assert len(encoded) == 1
    assert len(read) == 3
    assert sum(len(states) for states in read) < len(labels) / 10
    expected = Plain(model, onevision.processor).probabilities(QUESTIONS[0], labels)
    assert_close(prediction.probabilities, expected, NEGLIGIBLE)


def test_the_only_choice_does_not_look_sure(onevision):
    [prediction] = predict(onevision.model, onevision.processor, QUESTIONS[1:], choices=["e\u0301"] * 2)
    assert (prediction.text, prediction.probabilities) == ("e\u0301", {"e\u0301": 1})
    assert 0 < prediction.confidence < 0.01


def test_a_reply_that_is_cut_off(onevision):
    model, processor = onevision.model, onevision.processor
    [prediction] = predict(model, processor, QUESTIONS[1:], schema=PET, max_new_tokens=len('{"kind":"cat","ta'))
    assert prediction.confidence == prediction.field_confidence["tame"] == 0 < prediction.field_confidence["kind"]
    [prediction] = predict(model, processor, QUESTIONS[1:], choices=["cat", "dog"], max_new_tokens=2)
    assert (prediction.finish_reason, prediction.confidence) == ("length", 0)


def test_chat_has_those_of_its_last_reply(onevision):
    plain, chat = Plain(onevision.model, onevision.processor), Chat(onevision.model, onevision.processor)
    text = chat.send(QUESTIONS[0][0]["content"], schema=PET)
    assert_close(logs(chat.field_confidence), plain.fields(QUESTIONS[0], text))
    for _ in range(2):  # These go on from the cache of the turn before.
        question = [*chat.messages, user("And?")]
        label = "".join(chat.stream("And?", choices=LABELS))
        assert_close(chat.probabilities, plain.probabilities(question, LABELS))
        assert (chat.confidence, chat.field_confidence) == (chat.probabilities[label], None)
    chat.reset()
    assert chat.confidence is chat.probabilities is None


def test_logits_that_overflow_give_no_nan(onevision):
    model = onevision.load()
    model.get_output_embeddings().register_forward_hook(lambda *arguments: arguments[-1] * math.inf)
    for options in ({"max_new_tokens": 2}, {"choices": ["a", "bb"]}):
        [prediction] = predict(model, onevision.processor, QUESTIONS[1:], **options)
        json.dumps(vars(prediction), allow_nan=False)
        assert prediction.confidence == 0


def test_a_file_without_confidences_is_resumed(onevision, tmp_path):
    table, out = tmp_path / "table.csv", tmp_path / "out.jsonl"
    table.write_text("question\nWhich?\nAnd now?\n")
    command = ["predict", str(onevision.folder), str(table), "--out", str(out), "--choices=cat,dog", "--no-compile"]
    main(command)
    first, second = read_lines(out)
    assert first["confidence"] == first["probabilities"][first["prediction"]]
    earlier = {key: value for key, value in first.items() if key not in ("confidence", "probabilities")}
    out.write_text(json.dumps(earlier) + "\n")
    main(command)
    assert read_lines(out)[0] == earlier
    assert_close(read_lines(out)[1]["probabilities"], second["probabilities"])
