"""Requests take turns on one model and keep their work between turns, and each gets the reply that it gets alone.

The scheduler runs in the test's thread and on a clock that counts steps, so the order of events is fixed.
"""

from types import SimpleNamespace

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import polyvlm
from polyvlm.inference.batch import Batch
from polyvlm.inference.constraints import grammar_of
from polyvlm.inference.feature_cache import FrozenItem
from polyvlm.inference.prompts import encode_prompt, for_model
from polyvlm.inference.runner import Runner
from polyvlm.modeling.compiled.step import KernelSteps
from polyvlm.serving.conversations import ConversationCache, ConversationKeys
from polyvlm.serving.models import ServedModels
from polyvlm.serving.scheduler import FIRST_STEPS, Entry, Scheduler

from ..helpers import assert_close, count_calls, image, reply, user
from ..stock.conftest import stock_checkpoints  # noqa: F401

ENDLESS = grammar_of({"type": "string", "pattern": "^[a-z]{999}$"}, None)
MARKS = grammar_of(None, ["!!!"])  # A reply that has the same ids when it comes back as history.
PICTURE = [user(image(90, 60, 1), "What is this?")]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A step takes 50 ms, and each reading of the clock 1 ms."""
    clock, put = SimpleNamespace(seconds=0), Batch.put

    def advance(seconds):
        clock.seconds += seconds
        return clock.seconds

    monkeypatch.setattr("polyvlm.serving.scheduler.monotonic", lambda: advance(0.001))
    monkeypatch.setattr(Batch, "put", lambda *arguments: advance(0.05) and put(*arguments))
    return clock


class Server:
    def __init__(self, model, processor, batch_size=4, cache_bytes=2**26, names=("tuned",)):
        self.model, self.processor = model, for_model(processor, model)
        self.models = ServedModels(model, dict.fromkeys(names, self.processor), batch_size, cache_bytes)
        self.models.check_shortcuts(["image"])
        self.scheduler = Scheduler(self.models, ConversationCache(cache_bytes), batch_size)
        self.asked, self.ended = {}, []

    def ask(self, messages, tokens, model="tuned", grammar=ENDLESS, after=None, stop=(), choices=None, **options):
        """Send a request, which is the follow-up of the request `after`."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        grammar = grammar_of(None, choices) if choices else grammar
        prompt = encode_prompt(self.processor, messages, grammar, {})
        arguments = prompt, grammar, {"max_new_tokens": tokens, "do_sample": False} | options, stop
        runner = self.models.runners[model]
        request = runner.request(*arguments, lambda piece: piece or self.ended.append(request), choices)
        self.asked[request] = model, (*arguments, None, choices)
        items = [FrozenItem.of(item.tensors).key for item in prompt.items]
        self.scheduler.add(Entry(request, model, ConversationKeys(request, after, items)))
        return request

    def run(self):
        while not self.scheduler.is_idle:
            self.scheduler.run_next()

    def compare(self, *left_out):
        """Each reply has the tokens and the log-probabilities of one plain call of `generate`."""
        for request, (model, arguments) in self.asked.items():
            if request not in left_out:
                self.models.use(model)
                runner = Runner(self.model, self.processor, 1, {})
                runner.complete(solo := runner.request(*arguments), ())
                assert (request.error, request.text, request.finish_reason) == (None, solo.text, solo.finish_reason)
                assert request.ids == solo.ids[: len(request.ids)]
                assert_close(*(one.logprobs.values(request.ids) for one in (request, solo)))
                assert_close(request.probabilities, solo.probabilities)


def at(request, count, action):
    """Call `action` once `request` has `count` tokens."""
    extend = request.extend

    def watched(tokens):
        before = len(request.ids)
        extend(tokens)
        if before < count <= len(request.ids):
            action()

    request.extend = watched


def once_before(module, action):
    def hook(*_):
        handle.remove()
        action()

    handle = module.register_forward_pre_hook(hook)


def mixed_load(server):
    """Requests of all kinds arrive during a long reply, and one of them has a follow-up."""
    long, others = server.ask([user(image(90, 60, 1), "Go on. " * 20)], 30), []
    sampling = {"do_sample": True, "temperature": 2.0, "seed": 1, "frequency_penalty": 1.0}

    def follow_up():
        messages = [*PICTURE, reply("!!!"), user(image(40, 50, 3), "And this?")]
        others.append(server.ask(messages, 12, after=others[0]))

    def burst():
        others.append(server.ask(PICTURE, 9, grammar=MARKS))
        others.append(server.ask([user(image(30, 70, 2), "And what is that, then?")], 14, **sampling))
        others.append(server.ask("Hi", 11, repetition_penalty=2.0))
        at(others[0], 3, follow_up)

    def inside_the_prompt():
        inner = server.ask([user(image(20, 20, 4), "So?")], 2)
        at(inner, 2, lambda: early.append(not long.ids))

    early = []
    once_before(server.model.get_decoder().layers[-1], inside_the_prompt)
    at(long, 3, burst)
    server.run()
    assert (len(others), server.ended[-1], early) == (4, long, [server.scheduler.can_nest])
    server.compare()


def slow_but(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize(
    "name", slow_but(["qwen2.5-omni", "deepseek-v4-vision", "smolvlm", "intern-s1-moe"], "qwen2.5-omni")
)
def test_a_mixed_load_on_our_families(checkpoints, name):
    mixed_load(Server(checkpoints(name).model, checkpoints(name).processor))


@pytest.mark.filterwarnings("error:.*failed a check")
@pytest.mark.parametrize("name", slow_but(["qwen3_vl", "gemma4-channel", "qwen3_5", "lfm2_vl"]))
def test_a_mixed_load_on_stock_models(stock_checkpoints, name):  # noqa: F811
    """They have positions on several axes, a sliding window, recurrent layers and convolutions."""
    mixed_load(Server(stock_checkpoints(name).model, stock_checkpoints(name).processor))


@pytest.mark.slow
def test_a_mixed_load_with_virtual_tokens(minicpm):
    """No cache is kept then, so a paused reply reads its prompt again."""
    model = get_peft_model(minicpm.load(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    mixed_load(Server(model, minicpm.processor))


@pytest.mark.parametrize(("parts", "is_shared"), [(["language"], True), (["language", "connector"], False)])
def test_an_adapter_shares_features_with_its_base_only_if_they_are_equal(minicpm, parts, is_shared):
    model = minicpm.load()
    model = get_peft_model(model, polyvlm.lora_config(model, parts, init_lora_weights=False)).eval()
    server, encoded = Server(model, minicpm.processor, names=("tuned", "base")), count_calls(model.get_encoder("image"))
    server.ask(PICTURE, 2), server.ask(PICTURE, 2, "base")
    server.run()
    assert len(encoded) == (1 if is_shared else 2)
    server.compare()


@pytest.mark.slow
def test_a_compiled_reply_takes_every_step_in_the_kernel(minicpm, needs_compiler, monkeypatch):
    server = Server(*polyvlm.load(minicpm.folder, dtype="float32", compile=True))
    steps, run_kernel = [], KernelSteps._run_kernel
    monkeypatch.setattr(KernelSteps, "_run_kernel", lambda *both: steps.append(both[1]) or run_kernel(*both))
    long = server.ask("Go on.", 12)
    at(long, 3, lambda: server.ask("Hi", 1))
    server.run()
    assert (len(steps), server.ended[-1]) == (11, long)
    mixed_load(server)


@pytest.fixture
def server(minicpm):
    return Server(minicpm.load(), minicpm.processor, batch_size=2)


def test_a_short_request_runs_at_once_and_a_longer_one_joins_the_batch(server):
    embedded, long = count_calls(server.model.get_input_embeddings()), server.ask("Go on.", 20)
    at(long, 3, lambda: server.ask("Hi", 2))
    at(long, 8, lambda: server.ask("Hi there", FIRST_STEPS + 5, stop=["no such text"]))
    server.run()
    assert [len(ids) for ids in embedded[:18]] == [1] * 18
    assert [len(ids) for ids in embedded].count(2) in (5, 6)
    assert sum(ids.shape[1] > 1 for ids in embedded) == 3  # No prompt is read again.
    server.compare()


@pytest.mark.parametrize("cache_bytes", slow_but([2**26, 0], 2**26))
def test_when_long_replies_take_every_place(minicpm, cache_bytes):
    """Without room in the cache, the replies beyond one batch read their prompts again."""
    server = Server(minicpm.load(), minicpm.processor, 1, cache_bytes)
    embedded, shorts = count_calls(server.model.get_input_embeddings()), []
    longs = [server.ask(f"Go on, {number}.", 24) for number in range(3)]
    at(longs[0], 5, lambda: shorts.append(server.ask("Hi", 3)))
    at(longs[0], 24, lambda: shorts.append(min(len(request.ids) for request in longs)))
    server.run()
    assert server.ended[0] is shorts[0]
    assert shorts[1] > 5
    assert {len(ids) for ids in embedded} == {1}
    assert (sum(ids.shape[1] > 1 for ids in embedded) == 4) == bool(cache_bytes)
    server.compare()


@pytest.mark.parametrize("keeps_cache", slow_but([True, False], True))
def test_a_stream_of_short_requests_starves_no_long_one(server, keeps_cache):
    server.models.runners["tuned"].uses_caches = keeps_cache
    long = server.ask([user(image(90, 60), "Go on. " * 30)], 10)

    def ask_again():
        if not long.done and len(server.asked) < 100:
            at(server.ask("Hi", 1), 1, ask_again)

    once_before(server.model.get_encoder("image"), ask_again)
    server.run()
    assert 5 < len(server.asked) < 100
    server.compare(*list(server.asked)[3:])


@pytest.mark.slow
def test_a_short_request_runs_inside_the_encoder_of_another_and_with_its_own_adapter(adapter):
    server = Server(*polyvlm.load(adapter, dtype="float32"), names=("tuned", "base"))
    for outer, inner in (("tuned", "base"), ("base", "tuned")):
        long, seen = server.ask([user(image(90, 60, 1), "What is this? " * 20)], 12, outer), []

        def ask_briefly(inner=inner, long=long, seen=seen):
            at(
                server.ask([user(image(20, 20, 2), "So?")], 2, inner),
                2,
                lambda: seen.append(dict(long.prefix.features)),
            )

        once_before(server.model.get_encoder("image"), ask_briefly)
        server.run()
        assert seen == [{}]
    tuned, base = (server.ask(PICTURE, 14, name) for name in ("tuned", "base"))
    server.run()
    assert tuned.text != base.text
    server.compare()


def test_the_checkpoints_min_new_tokens_counts_from_the_start_of_each_reply(minicpm):
    model = minicpm.load()
    model.generation_config.update(min_new_tokens=12, sequence_bias=[[model.generation_config.eos_token_id[:1], 100.0]])
    server = Server(model, minicpm.processor)
    at(server.ask("Go on.", 40, grammar=None), 3, lambda: server.ask("Hi", 40, grammar=None))
    server.run()
    assert [len(request.ids) for request in server.ended] == [13, 13]


def test_choices_are_scored_beside_other_requests(server):
    labels, asked = ["cat", "cow", "dog"], []

    def classify():
        asked.append(server.ask(PICTURE, 9, grammar=grammar_of(None, labels)))
        asked[0].choices = labels
        server.ask([user(image(40, 50), "Go on.")], 10)

    at(server.ask("Go on.", 12), 2, classify)
    server.run()
    chat = polyvlm.Chat(server.model, server.processor)
    assert asked[0].text == chat.send(PICTURE[0]["content"], choices=labels, do_sample=False)
    assert asked[0].probabilities == pytest.approx(chat.probabilities, abs=1e-4)
    server.compare(*asked)


def test_a_reply_goes_on_inside_a_slow_prompt(server, clock):
    first, lengths = server.ask("Go on.", 20), []
    at(first, 2, lambda: server.ask(PICTURE, 1))
    once_before(server.model.get_encoder("image"), lambda: setattr(clock, "seconds", clock.seconds + 5))
    server.model.get_encoder("image").register_forward_hook(lambda *_: lengths.append(len(first.ids)))
    server.run()
    assert 5 < lengths[0] < 20
    server.compare()


@pytest.mark.parametrize("error", slow_but([ZeroDivisionError, torch.OutOfMemoryError], ZeroDivisionError))
def test_a_neighbour_that_fails_or_leaves_changes_no_reply(minicpm, error):
    server = Server(minicpm.load(), minicpm.processor)
    good = server.ask("Go on.", 16, do_sample=True, seed=1)
    bad, leaving = server.ask("Go on, too.", 16), server.ask("And you.", 16)
    at(leaving, 2, leaving.cancel)

    def fail(tokens, extend=bad.extend):
        if len(bad.ids) == 6:
            raise error
        extend(tokens)

    bad.extend = fail
    server.run()
    assert isinstance(bad.error, ZeroDivisionError if error is ZeroDivisionError else polyvlm.InputError)
    assert (len(good.ids), len(leaving.ids)) == (16, 2)
    server.compare(bad, leaving)


def test_a_request_that_finds_no_memory_inside_a_prompt_runs_after_it(server):
    long, short = server.ask("Go on. " * 30, 2), []

    def fail():
        raise torch.OutOfMemoryError

    def arrive():
        short.append(server.ask("Hi", 2))
        once_before(server.model.get_input_embeddings(), fail)

    once_before(server.model.get_decoder(), arrive)
    server.run()
    assert server.ended == [long, *short]
    server.compare()


def test_a_follow_up_reads_only_what_is_new_and_only_if_the_media_is_equal(server):
    first = server.ask(PICTURE, 9, grammar=MARKS)
    server.run()
    encoded = count_calls(server.model.get_encoder("image"))
    embedded = count_calls(server.model.get_input_embeddings())
    for picture, is_same in ((image(90, 60, 1), True), (image(90, 60, 2), False), (image(90, 60, 1), True)):
        encoded.clear(), embedded.clear()
        request = server.ask([user(picture, "What is this?"), reply("!!!"), user("Why?")], 3, after=first)
        server.run()
        assert request.prompt.ids[:20] == first.prompt.ids[:20]
        assert (encoded == []) == is_same
        assert (embedded[0].shape[1] < len(request.prompt.ids) - first.prompt.extents[0].stop) == is_same
    server.compare()


def test_the_oldest_conversation_makes_room(server):
    conversations, requests = server.scheduler.conversations, []
    for number in range(3):
        requests.append(server.ask(f"Is it {number}?", 2))
        server.run()
        conversations.budget = conversations.budget if number else int(2.5 * conversations.size)
    assert [conversations.get(request) is not None for request in requests] == [False, True, True]
    assert conversations.size <= conversations.budget


@pytest.mark.parametrize("name", ["llava-onevision", pytest.param("deepseek-v4-vision", marks=pytest.mark.slow)])
def test_choices_among_other_requests(checkpoints, name):
    server, labels = Server(checkpoints(name).model, checkpoints(name).processor), ["ca", "co", "cab", "do"]
    long = server.ask("Go on.", 6)
    asked = [server.ask("Which?", 9, choices=labels), server.ask(PICTURE, 9, choices=labels)]
    sampling = {"do_sample": True, "temperature": 5.0, "seed": 1}
    at(long, 2, lambda: asked.extend(server.ask(text, 9, choices=labels, **sampling) for text in ("This?", "Or that?")))
    server.run()
    assert [list(request.probabilities) for request in asked] == [labels] * 4
    server.compare()
