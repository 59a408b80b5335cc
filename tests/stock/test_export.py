"""Exports of transformers' own models, which must load and be asked in plain transformers as they were trained."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig
from safetensors.torch import save_file

import polyvlm
import polyvlm.hub_upload.export as exporting
from polyvlm import ChatCollator, InputError
from polyvlm.hub_upload.source import find_source
from polyvlm.hub_upload.tensors import write_tensors
from polyvlm.hub_upload.weights import WeightPlan
from polyvlm.loading.load import load_processor
from polyvlm.modeling.backends.choice import backend_of
from polyvlm.processors.core.task import Task

from ..helpers import ROOT, assert_close, encode, image, pil_image, read_json, reply, tensors_in, user
from ..hub_upload.common import contents, export, snippet, tune
from ..hub_upload.conftest import hub  # noqa: F401 (no test here can reach another hub)
from ..tiny.base import randomize, sizes
from .tiny import BUILDERS, WIDTH, decoder, qwen3_vl, qwen_tokenizer

pytestmark = pytest.mark.slow

QUESTION = [user(image(90, 60), "What?")]
SMALL = {"images_kwargs": {"size": {"shortest_edge": 64, "longest_edge": 256}}}
OPTIONS = {
    "qwen3_vl": SMALL | {"num_frames": 2},
    "qwen3_5-thinking": SMALL | {"enable_thinking": False},
    "gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16},
    "gemma4": {"max_soft_tokens": 140, "enable_thinking": True},
    "internvl": {"crop_to_patches": False},
    "minicpmv4_6": {"max_slice_nums": 1},
    "mistral3": {"size": {"longest_edge": 16}},
    "lfm2_vl": {"do_image_splitting": False},
}


def on_linear_layers(model, **options):
    """LoRA in the decoder, the tower and the connector."""
    backend = backend_of(model)
    layers = {layer for part in ("language", "vision", "connector") for layer in backend.lora_targets(part)}
    return LoraConfig(r=2, target_modules=[name for name, layer in model.named_modules() if layer in layers], **options)


def run_of(stock, folder, task=None, base=None, **options):
    """An adapter with its processor and task, and the model that runs it unmerged."""
    model = hf.AutoModelForImageTextToText.from_pretrained(base or stock.folder, dtype=torch.float32)
    tuned = tune(model, on_linear_layers(model, **options), folder)
    load_processor(str(stock.folder)).with_task(task or Task()).save_pretrained(folder)
    return folder, tuned


def edited_copy(stock, folder, **files):
    """The checkpoint, with further keys in some of its JSON files."""
    shutil.copytree(stock.folder, folder)
    for name, keys in files.items():
        (folder / f"{name}.json").write_text(json.dumps(read_json(folder / f"{name}.json") | keys))
    return folder


@torch.no_grad()
def assert_same_logits(out, tuned):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    inputs = encode(hf.AutoProcessor.from_pretrained(out), QUESTION)
    assert not any(report.values())
    assert_close(model(**inputs).logits, tuned(**inputs).logits, 2e-4)


@pytest.fixture(scope="module")
def stranger(stock_checkpoints, tmp_path_factory):
    """Each type's tuned model, and what one process without polyvlm got from the exports."""
    folder, models, jobs = tmp_path_factory.mktemp("stranger"), {}, {}
    pil_image(90, 50).save(folder / "image.jpg")
    question = user({"type": "image", "path": str(folder / "image.jpg")}, "Describe it.")
    chats = [[question], [{"role": "system", "content": "Other"}, question]]
    for name, options in OPTIONS.items():
        task = Task(prompt="Describe it.", system='Say "it\'s {0}" %}\n合计', processor_kwargs=options)
        run, models[name] = run_of(stock_checkpoints(name), folder / f"run {name}", task)
        Path(run, "training.json").write_text(json.dumps(record_of(stock_checkpoints(name), media=["image"])))
        out = export(run, folder / name, check=True)
        jobs[f"inputs {name}"] = ("stock", name, chats)
        jobs[f"snippet {name}"] = ("run", snippet(out).replace("max_new_tokens=256", "max_new_tokens=6"))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    script = ROOT / "tests/hub_upload/stranger.py"
    subprocess.run([sys.executable, "-I", script], cwd=folder, stdin=subprocess.DEVNULL, check=True)
    results = torch.load(folder / "results.pt")
    assert not [result["error"] for result in results.values() if "error" in result]
    return folder, chats, models, {key: result["value"] for key, result in results.items()}


def record_of(stock, **fields):
    record = {"format": 1, "base_model": str(stock.folder), "settings": {}, "data": None, "eval_data": None, "task": {}}
    return record | {"rows": {}, "trainable_parameters": 1, "versions": {}, "results": {}} | fields


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_plain_transformers_gives_the_inputs_of_training_and_the_adapters_reply(stranger, stock_checkpoints, name):
    folder, chats, models, seen = stranger
    trained = load_processor(str(folder / f"run {name}"))
    for chat, (inputs, logits) in zip(chats, seen[f"inputs {name}"], strict=True):
        batch = ChatCollator(trained)([{"messages": [*chat, reply("Red.")]}])
        length = int((batch.pop("labels")[0] != -100).nonzero()[0])
        per_token = ("input_ids", "attention_mask", *trained.token_input_names)
        expected = {key: value[:, :length] if key in per_token else value for key, value in batch.items()}
        assert_close(inputs, expected, 0)
        assert_close(logits, models[name](**inputs).logits[0, -1], 2e-4)
    default = stock_checkpoints(name).inputs(chats[1])
    assert default.pixel_values.shape != inputs["pixel_values"].shape

    inputs = seen[f"inputs {name}"][0][0]
    output = models[name].generate(**inputs, do_sample=False, max_new_tokens=6)
    assert seen[f"snippet {name}"] == trained.decode(output[0, length_of(inputs) :], skip_special_tokens=True) + "\n"


def length_of(inputs):
    return inputs["input_ids"].shape[1]


@pytest.mark.parametrize("name", OPTIONS)
def test_polyvlm_asks_the_export_as_the_run_and_can_drop_its_task(stranger, stock_checkpoints, name):
    folder, base = stranger[0], stock_checkpoints(name).folder
    for exported, expected in (
        (load_processor(str(folder / name)), load_processor(str(folder / f"run {name}"))),
        (load_processor(str(folder / name), task="none"), load_processor(str(base))),
    ):
        actual, wanted = (encode(processor, [user(image(90, 60))]) for processor in (exported, expected))
        assert_close(dict(actual), dict(wanted), 0)


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in OPTIONS])
def test_an_adapter_is_merged_under_the_names_of_the_checkpoint(stock_checkpoints, name, tmp_path):
    stock = stock_checkpoints(name)
    run, tuned = run_of(stock, tmp_path / "run", Task(system="Be brief.", prompt_prefix="Look."))
    out = export(run, tmp_path / "out", check=True)
    assert tensors_in(out).keys() == tensors_in(stock.folder).keys()
    assert_same_logits(out, tuned)


@pytest.mark.parametrize(
    ("name", "options", "stays_tied"),
    [
        ("gemma3", {"target_modules": ["lm_head"]}, False),
        ("gemma3", {"target_modules": ["embed_tokens"]}, False),
        ("gemma4", {"target_modules": ["per_layer_projection"], "modules_to_save": ["lm_head"]}, False),
        ("gemma3", {"target_modules": ["o_proj"], "trainable_token_indices": [5, 6], "use_dora": True}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_a_tied_head_is_untied_only_if_the_adapter_makes_it_differ(
    stock_checkpoints, name, options, stays_tied, tmp_path
):
    tuned = tune(stock_checkpoints(name).load(), LoraConfig(r=2, **options), tmp_path / "run")
    out = export(tmp_path / "run", tmp_path / "out", check=True)
    assert hf.AutoConfig.from_pretrained(out).tie_word_embeddings == stays_tied
    assert_same_logits(out, tuned)


def with_experts():
    config = qwen3_vl()[0].to_dict()
    text = config["text_config"] | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    return {"text_config": without_type(text), "vision_config": without_type(config["vision_config"])}


def without_type(config):
    return {key: value for key, value in config.items() if key != "model_type"}


def odd_config(model_type):
    """A tiny config of a type whose tensors transformers rearranges, or whose experts are transposed."""
    text, tower = decoder(qwen_tokenizer()), sizes(32, 48, 1, 2, image_size=16, patch_size=4)
    if model_type == "aria":
        text |= {"moe_num_experts": 3, "moe_topk": 2}
        return hf.AriaConfig(text_config=text, vision_config=tower, projector_patch_to_query_dict={16: 4})
    if model_type == "qianfan_ocr":
        return hf.QianfanOCRConfig(text_config=text, vision_config=tower)
    config = with_experts()
    if model_type == "qwen3_5_moe":
        config["text_config"] |= {"layer_types": ["full_attention"] * 2, "shared_expert_intermediate_size": WIDTH}
    return hf.AutoConfig.for_model(model_type, **config)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "aria", "qianfan_ocr"])
def test_rearranged_tensors_and_fused_experts_merge_as_in_peft_and_keep_their_layout(model_type, tmp_path):
    base, run, out = (tmp_path / name for name in ("base", "run", "out"))
    randomize(hf.AutoModelForImageTextToText.from_config(odd_config(model_type))).save_pretrained(base)
    stored = tensors_in(base)
    if model_type == "qwen3_vl_moe":  # The released ones have the inputs' axis first.
        stored |= {name: value.mT.contiguous() for name, value in stored.items() if ".experts." in name}
        save_file(stored, base / "model.safetensors")
    model = hf.AutoModelForImageTextToText.from_pretrained(base)
    fused = [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
    assert bool(fused) == (model_type != "qianfan_ocr")
    expected = tune(model, on_linear_layers(model, target_parameters=fused), run).merge_and_unload().state_dict()

    shutil.copytree(base, out)
    write_tensors(WeightPlan(find_source(str(run), None, False), None, False).tensors, out, lambda line: None)
    assert {name: value.shape for name, value in tensors_in(out).items()} == {n: v.shape for n, v in stored.items()}
    assert_close(hf.AutoModelForImageTextToText.from_pretrained(out).state_dict(), expected, 1e-6)


def test_the_update_is_kept_by_default_and_rounding_is_measured(stock_checkpoints, tmp_path):
    stock = stock_checkpoints("gemma4")
    stock.load(dtype=torch.bfloat16).save_pretrained(base := tmp_path / "base")
    load_processor(str(stock.folder)).save_pretrained(base)
    run, tuned = run_of(stock, tmp_path / "run", base=base, lora_alpha=0.01)
    lines = []
    assert_same_logits(export(run, tmp_path / "out", check=True, progress=lines.append), tuned)
    assert any(line.startswith("To keep the update") for line in lines)
    with pytest.warns(UserWarning, match="Rounding the weights to float16 moves the logits"):
        export(run, tmp_path / "small", dtype="float16", check=True)
    assert hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "small").dtype == torch.float16


def test_the_check_fails_if_plain_transformers_would_ask_differently(stock_checkpoints, tmp_path, monkeypatch):
    run, _ = run_of(stock_checkpoints("qwen3_vl"), tmp_path / "run", Task(processor_kwargs=SMALL))
    monkeypatch.setattr(exporting, "write_stock_files", lambda processor, out: None)
    with pytest.raises(ValueError, match="its processor gives other"):
        export(run, tmp_path / "out", check=True)


def test_an_adapter_merges_into_a_base_that_bitsandbytes_stored(stock_checkpoints, tmp_path):
    stock = stock_checkpoints("internvl")
    run, _ = run_of(stock, tmp_path / "run")
    for part in polyvlm.load(stock.folder, quantize="4bit", device_map="cpu"):
        part.save_pretrained(tmp_path / "4bit")
    out = export(run, tmp_path / "out", base_model=tmp_path / "4bit", check=True)
    assert "quantization_config" not in read_json(out / "config.json")
    assert tensors_in(out).keys() == tensors_in(stock.folder).keys()


@pytest.mark.parametrize("code", ["bundled", "base"])
def test_a_full_run_brings_no_code_and_no_other_files(stock_checkpoints, code, tmp_path):
    stock = stock_checkpoints("qwen3_5")
    remote = {"auto_map": {"AutoModel": "theirs.Model", "AutoProcessor": "theirs.Processor"}}
    base = edited_copy(stock, tmp_path / "base", config=remote, processor_config=remote)
    save_file(tensors_in(base) | {"mtp.fc.weight": torch.ones(2, 2)}, base / "model.safetensors")
    tuned = randomize(stock.load(), seed=1)
    tuned.save_pretrained(run := tmp_path / "run")
    load_processor(str(base)).with_task(Task(processor_kwargs=SMALL)).save_pretrained(run)
    (run / "training.json").write_text(json.dumps(record_of(stock, base_model=str(base))))
    for folder in (base, run):
        for name in ("theirs.py", "customers.csv", "vocab.txt"):
            (folder / name).write_text("raise SystemExit")

    out = export(run, tmp_path / "out", code, check=True)
    assert contents(out).keys() == {*contents(stock.folder), "README.md", "polyvlm_export.json", "task.json"}
    assert not [name for name, data in contents(out).items() if b"theirs" in data or bytes(tmp_path) in data]
    assert ("mtp.fc.weight" in tensors_in(out)) == (code == "base")
    assert_same_logits(out, tuned)


def test_files_in_the_form_of_released_checkpoints(stock_checkpoints, hub, tmp_path):  # noqa: F811
    """Qwen3.5's shards, no generation config, a file for each preprocessor, and the template with the tokenizer."""
    stock = stock_checkpoints("qwen3_5")
    base = edited_copy(stock, tmp_path / "base", tokenizer_config={"chat_template": stock.processor.chat_template})
    stock.processor.image_processor.save_pretrained(base)
    stock.processor.video_processor.save_pretrained(base)
    shard = "model.safetensors-00001-of-00001.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors_in(base), shard)}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    (base / "model.safetensors").rename(base / shard)
    for name in ("generation_config.json", "processor_config.json", "chat_template.jinja"):
        (base / name).unlink()
    hub.add("me/model", contents(base) | {"notes.txt": b"Mine"}, private=True)

    out = export(base, tmp_path / "out", check=True)
    model = hf.AutoModelForImageTextToText.from_pretrained(out)
    assert stock.processor.tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    with pytest.raises(InputError, match="--overwrite"):
        export(stock.folder, out)
    export(stock.folder, out, overwrite=True, push="me/model")
    assert shard not in contents(out)
    assert hub.files["me/model"] == contents(out) | {"notes.txt": b"Mine"}


def test_an_export_of_an_export_holds_only_the_later_task(stranger, stock_checkpoints, tmp_path):
    stock, first = stock_checkpoints("internvl"), stranger[0] / "internvl"
    run, _ = run_of(stock, tmp_path / "run", Task(processor_kwargs={"max_patches": 2}), base=first)
    plain = hf.AutoProcessor.from_pretrained(export(run, tmp_path / "out", check=True))
    actual, expected = encode(plain, QUESTION), stock.inputs(QUESTION, {"max_patches": 2})
    assert_close(dict(actual), dict(expected), 0)


def test_what_no_file_holds_is_in_the_snippet_and_the_flags(stock_checkpoints, tmp_path):
    stock, lines = stock_checkpoints("gemma4"), []
    task = Task(prompt="Count.", system="End with <turn|>.", choices=["a"], processor_kwargs={"num_frames": 4})
    run, _ = run_of(stock, tmp_path / "run", task)
    (run / "training.json").write_text(json.dumps(record_of(stock, media=["video"])))
    out = export(run, tmp_path / "out", check=True, progress=lines.append)
    keywords = "load_audio_from_video=True, sanitize_control_tokens=True"
    assert keywords in snippet(out)
    assert lines[-1].endswith(keywords)
    assert """--media-io-kwargs '{"video": {"num_frames": 4}}'""" in lines[-3]
    assert "trust" not in (out / "README.md").read_text()
    plain, chat = hf.AutoProcessor.from_pretrained(out), [{"role": "system", "content": task.system}, *QUESTION]
    expected = encode(load_processor(str(run)), QUESTION).input_ids
    assert encode(plain, chat, sanitize_control_tokens=True).input_ids.equal(expected)
    assert plain.video_processor.num_frames == 4
