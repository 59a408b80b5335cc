"""The calls on MiniCPM-V's model cards."""

import contextlib

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from polyvlm import InputError

from ..helpers import image, pil_image, read_json, user

PLAIN_GREEDY = {"sampling": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": 8}


def load(folder):
    model = AutoModel.from_pretrained(
        folder, trust_remote_code=True, attn_implementation="sdpa", torch_dtype=torch.float32
    )
    return model.eval(), AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def card_content(parts):
    for part in parts:
        paths = part.get("path", [])
        yield from [part["text"]] if "text" in part else map(Image.open, [paths] if isinstance(paths, str) else paths)


@pytest.mark.parametrize("version", ["2.0", "2.5", "2.6", "4.0", "4.5"])
def test_chat_gives_the_answers_of_the_goldens(version, shared):
    with contextlib.chdir(shared / f"goldens/minicpm-v-{version}"):
        model, tokenizer = load("checkpoint")
        expected = load_file("expected.safetensors")
        for case in read_json("cases.json"):
            msgs = [message | {"content": list(card_content(message["content"]))} for message in case["messages"]]
            options = case.get("processor_kwargs", {})
            answer = model.chat(image=None, msgs=msgs, tokenizer=tokenizer, **PLAIN_GREEDY, **options)
            # Of the special tokens in these random answers, one is neither a turn marker nor a placeholder.
            ids, spare = expected[f"{case['name']}.generated"].flatten().tolist(), "<|fim_middle|>"
            shown = [
                i for i in ids if tokenizer.decode(i, skip_special_tokens=True) or tokenizer.decode(i) in (spare, "")
            ]
            text = tokenizer.decode(shown).strip()
            prefix = "<think>\n" if options.get("enable_thinking") else ""
            assert (answer[0] if version == "2.0" else answer) == prefix + text


def test_2_0_returns_the_context_and_the_settings(checkpoints):
    model, tokenizer = load(checkpoints("minicpm-v-2.0").folder)
    msgs = [{"role": "user", "content": "What is it?"}]
    answer, context, settings = model.chat(pil_image(50, 40), msgs, None, tokenizer, temperature=0.5, max_new_tokens=4)
    assert context == [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": answer}]
    assert len(msgs) == 1
    assert (settings["temperature"], settings["top_k"], settings["repetition_penalty"]) == (0.5, 100, 1.05)


def test_without_sampling_there_are_three_beams_and_a_penalty_that_ignores_the_prompt(minicpm):
    model, tokenizer = load(minicpm.folder)
    text = "".join(map(chr, range(33, 127)))
    inputs = minicpm.inputs([{"role": "system", "content": "Be brief."}, user(image(60, 50), text)])
    # From embeddings, as the authors generate, `generate` never sees the prompt's ids.
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
    ids = model.generate(inputs_embeds=embeddings, **inputs, num_beams=3, repetition_penalty=1.2, max_new_tokens=12)
    msgs = [{"role": "user", "content": text}]
    answer = model.chat(
        pil_image(60, 50), msgs, tokenizer, sampling=False, max_new_tokens=12, system_prompt="Be brief."
    )
    assert answer == tokenizer.decode(ids[0], skip_special_tokens=True).strip()


def test_streams_and_batches_equal_single_answers(minicpm):
    model, tokenizer = load(minicpm.folder)
    rows = [[{"role": "user", "content": [pil_image(60, 50), "What?"]}], [{"role": "user", "content": "Hello there"}]]
    answers = [model.chat(msgs=msgs, tokenizer=tokenizer, **PLAIN_GREEDY) for msgs in rows]
    assert model.chat(msgs=rows, tokenizer=tokenizer, **PLAIN_GREEDY) == answers
    assert "".join(model.chat(msgs=rows[0], tokenizer=tokenizer, stream=True, **PLAIN_GREEDY)).strip() == answers[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_inp_length": 5}, "more than `max_inp_length`"),
        ({"stream": True, "sampling": False}, "cannot stream"),
        ({"vision_hidden_states": [[]]}, "mm_encoder_outputs"),
        ({"msgs": []}, "list of messages"),
    ],
)
def test_errors(minicpm, options, cause):
    with pytest.raises(InputError, match=cause):
        minicpm.model.chat(**{"msgs": [{"role": "user", "content": "Hello"}]} | options)


def test_several_answers_are_all_returned_and_scores_are_refused(minicpm):
    options = {"msgs": [{"role": "user", "content": [pil_image(50, 40), "What?"]}], "processor": minicpm.processor}
    torch.manual_seed(0)
    assert len(set(minicpm.model.chat(**options, num_return_sequences=3, max_new_tokens=8))) == 3
    with pytest.raises(InputError, match="`output_scores`"):
        minicpm.model.chat(**options, output_scores=True)
