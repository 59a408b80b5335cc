"""`base` exports keep the layout of the model that was tuned."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from polyvlm import lora_config
from polyvlm.hub_upload.manifest import MANIFEST
from polyvlm.hub_upload.model_files import named_code

from ..helpers import assert_close, encode, image, pil_image, tensors_in, user
from ..properties.test_01_official_in import GOLDENS
from .common import contents, export, logits_of, snippet, tune

QUESTION = [user(image(60, 40), "What is this?")]
pytestmark = pytest.mark.filterwarnings("ignore:The config names")


def release(shared, name, folder):
    """A golden with the kinds of side files that a release has."""
    shutil.copytree(shared / "goldens" / name / "checkpoint", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    (folder / "assets").mkdir()
    code = named_code(folder / "config.json")
    for file in ("LICENSE", "spk_dict.pt", "assets/Vocos.pt", *(["resampler.py"] if code else [])):
        (folder / file).write_text(f"# {file}")
    for file in code:
        (folder / file).write_text("from .resampler import Resampler")
    return folder


def layout(folder):
    """Each side file's content, and each shard's names, types and shapes."""
    files = {name: body for name, body in contents(folder).items() if name not in ("README.md", MANIFEST)}
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            files[shard.name] = {name: (own.get_dtype(), own.get_shape()) for name, own in slices.items()}
    if index := files.pop("model.safetensors.index.json", None):
        files["index"] = json.loads(index)["weight_map"]
    return files


@pytest.mark.parametrize("name", GOLDENS)
@pytest.mark.slow
def test_a_tuned_golden_has_the_layout_of_its_base(name, shared, tmp_path):
    base = release(shared, name, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    tune(model, lora_config(model, r=2), tmp_path / "adapter")
    AutoProcessor.from_pretrained(base).save_pretrained(tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base")
    before, after = tensors_in(base), tensors_in(out)
    changed = {key for key in before if not torch.equal(before[key].float(), after[key].float())}
    written, expected = layout(out), layout(base)
    written.pop("task.json", None)  # Omni's says that it hears videos.
    for shard in base.glob("*.safetensors"):
        expected[shard.name] |= {key: ("F32", list(before[key].shape)) for key in changed & expected[shard.name].keys()}
    assert json.loads(written.pop("config.json")).keys() == json.loads(expected.pop("config.json")).keys()
    assert written == expected
    assert len(changed) == len(tensors_in(tmp_path / "adapter")) // 2
    assert not any(key.startswith(("talker.", "token2wav.", "mtp.", "vision", "vpm.")) for key in changed)


@pytest.mark.slow
def test_an_untrained_fp8_checkpoint_stays_as_it_is(shared, tmp_path):
    source = shared / "goldens/deepseek-v4-vision/checkpoint-fp8"
    assert layout(export(source, tmp_path / "out", "base", check=True)) == layout(source)


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("llava-onevision", "LlavaOnevisionForConditionalGeneration"),
        ("qwen2.5-omni", "Qwen2_5OmniThinkerForConditionalGeneration"),
    ],
)
def test_transformers_own_classes_give_the_same_logits(name, stock, shared, tmp_path):
    base = shared / "goldens" / name / "checkpoint"
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tuned = tune(model, lora_config(model, ["language", "vision", "connector"], r=2), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", "base", dtype="float32")
    model, report = getattr(transformers, stock).from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    processor = getattr(transformers, type(AutoProcessor.from_pretrained(base)).__name__).from_pretrained(out)
    inputs = encode(processor, QUESTION)
    assert_close(model(**inputs).logits, tuned(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-omni", "minicpm-v-4.5", "deepseek-v4-vision"])
def test_a_fully_trained_model_gets_back_what_saving_left_out(name, shared, tmp_path):
    base = release(shared, name, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path / "trained", max_shard_size="100KB")
    out = export(tmp_path / "trained", tmp_path / "out", "base", base_model=base, check=True)
    written, expected = layout(out), layout(base)
    for file in ("config.json", "generation_config.json"):
        assert json.loads(written.pop(file)).keys() >= json.loads(expected.pop(file)).keys() - {"_from_model_config"}
    written.pop("task.json", None)  # Omni's says that it hears videos.
    assert written == expected
    torch.testing.assert_close(tensors_in(out), tensors_in(base) | tensors_in(tmp_path / "trained"), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-2.6"])
def test_a_bundled_export_goes_back_to_the_base_layout(name, shared, tmp_path):
    base = release(shared, name, tmp_path / "base")
    written = layout(export(export(base, tmp_path / "bundled"), tmp_path / "out", "base", base_model=base))
    expected = layout(base)
    assert json.loads(written.pop("config.json")) == json.loads(expected.pop("config.json"))
    assert written == expected


@pytest.mark.slow
def test_an_encoder_that_training_did_not_load_comes_from_the_base(onevision, tmp_path):
    onevision.load(modalities=()).save_pretrained(tmp_path / "trained")
    out = export(tmp_path / "trained", tmp_path / "out", "base", base_model=onevision.folder, check=True)
    assert torch.equal(logits_of(out, QUESTION), logits_of(onevision.folder, QUESTION))


def test_missing_code_of_the_authors_is_pointed_out(shared, tmp_path):
    with pytest.warns(UserWarning, match="configuration_minicpm.py.*--base-model"):
        out = export(shared / "goldens/minicpm-v-2.6/checkpoint", tmp_path / "out", "base")
    assert "vllm serve out --trust-remote-code\n" in (out / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("code", ["base", "bundled"])
@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-2.6"])
@pytest.mark.parametrize("change", ["template", "settings", "tokenizer alone"])
def test_what_training_changed_in_the_processor_is_kept(change, name, code, shared, tmp_path):
    base = shared / "goldens" / name / "checkpoint"
    model, processor = AutoModelForCausalLM.from_pretrained(base), AutoProcessor.from_pretrained(base)
    question = [user(image(300, 200), "What is this?")]
    before = encode(processor, question)
    tune(model, lora_config(model, r=2), tmp_path / "adapter")
    if change == "template":
        processor.chat_template = "Tuned. " + processor.chat_template
    elif change == "settings":
        processor.image_processor.max_slice_nums, processor.image_processor.image_mean = 1, (0.1, 0.2, 0.3)
    else:
        processor.tokenizer.add_tokens(["this?"])
    (processor.tokenizer if change == "tokenizer alone" else processor).save_pretrained(tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", code)
    after = encode(AutoProcessor.from_pretrained(out), question)
    torch.testing.assert_close(dict(after), dict(encode(processor, question)))
    assert not all(torch.equal(after[key], before[key]) for key in before)
    assert len(AutoTokenizer.from_pretrained(out)) == len(processor.tokenizer)


@pytest.mark.slow
def test_the_snippet_of_a_base_export_runs(minicpm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pil_image(50, 40).save("image.jpg")
    exec(snippet(export(minicpm.folder, "my model", "base")), {})
    assert capsys.readouterr().out.strip()
