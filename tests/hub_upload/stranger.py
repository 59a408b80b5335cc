"""A script that uses exports where polyvlm cannot be imported, and saves what it saw for the tests."""

import contextlib
import io
import json
import sys
import traceback
from pathlib import Path

sys.modules["polyvlm"] = None

import torch  # noqa: E402
import transformers  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig  # noqa: E402

TRUST = {"trust_remote_code": True}
QUESTION = [{"role": "user", "content": [{"type": "image", "path": "image.jpg"}, {"type": "text", "text": "What?"}]}]


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **TRUST, **options
    )
    processor = AutoProcessor.from_pretrained(folder, **TRUST)
    assert not any(report.values()), report
    assert all(type(own).__module__.startswith("transformers_modules.") for own in (model, model.config, processor))
    return model, processor


def encode(processor, messages, **options):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"} | options
    return processor.apply_chat_template(messages, **options)


@torch.no_grad()
def golden(folder, cases, cwd):
    model, processor = load(folder)
    seen = {}
    with contextlib.chdir(cwd):
        for name, (messages, options) in cases.items():
            inputs = encode(processor, messages, **options)
            seen[f"{name}.input_ids"] = inputs.input_ids[0]
            seen[f"{name}.logits"] = model(**inputs).logits[0, -8:]
            seen[f"{name}.generated"] = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, -8:]
    return seen


def inputs(folder, conversations):
    processor = AutoProcessor.from_pretrained(folder, **TRUST)
    return [dict(encode(processor, messages)) for messages in conversations]


def tune_and_save(folder, saved):
    """One step of LoRA, merged and saved; then the logits before, after, and from the saved folder."""
    model, processor = load(folder)
    inputs = encode(processor, QUESTION)
    before = model(**inputs).logits
    targets = [
        name for name, _ in model.named_modules() if name.endswith(("q_proj", "q_b_proj")) and "index" not in name
    ]
    model = get_peft_model(model, LoraConfig(r=2, target_modules=targets))
    model(**inputs, labels=inputs.input_ids.masked_fill(inputs.mm_token_type_ids > 0, -100)).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.05).step()
    model = model.merge_and_unload().eval()
    model.save_pretrained(saved)
    processor.save_pretrained(saved)
    again, processor = load(saved)
    return before, model(**inputs).logits, again(**encode(processor, QUESTION)).logits


def four_bit(folder):
    model, processor = load(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
    quantized = [name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"]
    return quantized, model(**encode(processor, QUESTION)).logits


def other_classes(folder):
    pipeline = transformers.pipeline("image-text-to-text", folder, **TRUST)
    [answer] = pipeline(text=QUESTION, max_new_tokens=2, return_full_text=False)
    return type(transformers.AutoModel.from_pretrained(folder, **TRUST)).__name__, answer["generated_text"]


def chat(folder):
    """As in MiniCPM-V's model cards."""
    model = transformers.AutoModel.from_pretrained(folder, **TRUST)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **TRUST)
    messages = [{"role": "user", "content": [Image.open("image.jpg"), "What?"]}]
    return model.chat(msgs=messages, tokenizer=tokenizer, max_new_tokens=8, sampling=False)


@torch.no_grad()
def stock(folder, conversations):
    """The inputs and the last logits for each conversation, from transformers' own classes."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    processor = AutoProcessor.from_pretrained(folder)
    assert not any(report.values()), report
    batches = [encode(processor, messages) for messages in conversations]
    return [(dict(batch), model(**batch).logits[0, -1]) for batch in batches]


def run(code):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


if __name__ == "__main__":
    results = {}
    for key, (function, *arguments) in json.loads(Path("jobs.json").read_text()).items():
        try:
            results[key] = {"value": globals()[function](*arguments)}
        except Exception:
            results[key] = {"error": traceback.format_exc()}
    torch.save(results, "results.pt")
