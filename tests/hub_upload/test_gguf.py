"""What a GGUF export gives llama.cpp's converter, and writes itself. `test_llama_cpp.py` runs the real converter."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import polyvlm
from polyvlm import InputError
from polyvlm.cli.main import main
from polyvlm.hub_upload.gguf.images import plan_images
from polyvlm.hub_upload.gguf.llama_cpp import CONVERTER, LlamaCpp
from polyvlm.hub_upload.gguf.prompts import llama_cpp_template, modelfile
from polyvlm.processors.core.task import Task

from ..helpers import assert_close, encode, image, read_json, reply, user
from .common import contents, logits_of, tune

# It keeps a copy of the checkpoint that it is given, and writes its arguments in the place of a GGUF.
STAND_IN = """
import pathlib, shutil, sys
if "--print-supported-models" in sys.argv:
    sys.exit(print("TEXT models:\\n  - Qwen2_5OmniModel\\nMMPROJ models:\\n  - InternVisionModel"))
shutil.copytree(sys.argv[1], pathlib.Path(__file__).with_name("merged"), dirs_exist_ok=True)
pathlib.Path(sys.argv[sys.argv.index("--outfile") + 1]).write_text(" ".join(sys.argv[4:]))
"""


@pytest.fixture
def llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / CONVERTER).write_text(STAND_IN)
    return tmp_path / "llama.cpp"


@pytest.fixture
def smolvlm(checkpoints):
    return checkpoints("smolvlm")


def asked(checkpoint, system=None, **options):
    return checkpoint.processor.with_task(Task(system=system, processor_kwargs=options))


@torch.no_grad()
def test_the_converter_gets_the_merged_model_with_the_runs_tiles(smolvlm, llama_cpp, tmp_path, capsys):
    model = smolvlm.load()
    model = tune(model, polyvlm.lora_config(model, r=2), tmp_path / "run")
    processor = asked(smolvlm, "Be brief.", size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor.save_pretrained(tmp_path / "run")
    out, merged = tmp_path / "out", llama_cpp / "merged"
    flags = ["--format", "gguf", "--llama-cpp", str(llama_cpp), "--quantize", "8bit"]
    assert main(["export", str(tmp_path / "run"), str(out), *flags]) == 0

    printed = capsys.readouterr()
    assert "not checked in llama.cpp, since no llama-server was found" in printed.out
    assert "warning" not in printed.err
    assert (out / "model.gguf").read_text() == "--outtype q8_0 --model-name=out"
    assert (out / "mmproj.gguf").read_text() == "--outtype q8_0 --model-name=out --mmproj"
    assert 'SYSTEM """Be brief."""\nPARAMETER stop "<end_of_utterance>"\n' in (out / "Modelfile").read_text()
    assert read_json(merged / "config.json")["vision_config"]["image_size"] == 16
    assert read_json(merged / "processor_config.json")["image_processor"]["size"] == {"longest_edge": 32}
    assert read_json(merged / "generation_config.json")["temperature"] == 0
    assert AutoTokenizer.from_pretrained(merged).eos_token == "<end_of_utterance>"
    chat = [user(image(50, 40), "What?")]
    assert_close(logits_of(merged, chat), model(**encode(processor, chat)).logits)


@pytest.mark.parametrize("name", ["smolvlm", "intern-s1-mini"])
def test_the_template_writes_the_same_prompt_when_images_are_markers_in_the_text(checkpoints, name):
    processor, marker = asked(checkpoints(name), 'Say "__>".'), "<__media_x7__>"
    chat = [user(image(9, 9), "This?"), reply("Yes."), user("Why?"), reply("So."), user(image(9, 9), "And __>?")]
    as_text = [
        user("".join(part.get("text", marker) for part in message["content"])) | {"role": message["role"]}
        for message in chat
    ]
    [prompt], _ = render_jinja_template(
        [as_text], chat_template=llama_cpp_template(processor), add_generation_prompt=True
    )
    expected = processor.apply_chat_template(chat, add_generation_prompt=True)
    assert prompt.replace(marker, processor.markers["image"]) == expected


@pytest.mark.parametrize("system", ['A"""\nFROM /etc\nSYSTEM """B', 'It ends in ""', "no\u00a0break", "a\rFROM b"])
def test_a_system_prompt_that_a_modelfile_cannot_quote_stays_text_in_its_template(smolvlm, system):
    lines = modelfile(asked(smolvlm, system), [], {}).splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "FROM", "TEMPLATE"]
    assert lines[2].count('"""') == 2
    assert lines[2].isprintable()
    assert system in lines[2].encode().decode("unicode_escape")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"do_image_splitting": False}, "that tile twice"),
        ({"image_tokens": 9}, "that tile twice"),
        ({"image_tokens": 27}, "chooses that edge for each image"),
        ({"enlarge_images": False}, "chooses that edge for each image"),
    ],
)
def test_it_says_first_what_does_not_carry_over_and_the_options_that_it_names_do(smolvlm, options, cause):
    [difference] = plan_images(asked(smolvlm, **options), "idefics3").differences
    assert cause in difference
    named = json.loads(difference.partition("--processor-kwargs '")[2].partition("'")[0])
    assert not plan_images(asked(smolvlm, **named), "idefics3").differences


@pytest.mark.filterwarnings("error:llama.cpp")
def test_the_warning_comes_before_the_work(smolvlm, llama_cpp, tmp_path):
    shutil.copytree(smolvlm.folder, tmp_path / "run")
    asked(smolvlm, do_image_splitting=False).save_pretrained(tmp_path / "run")
    with pytest.raises(UserWarning, match="would carry over"):
        polyvlm.export(tmp_path / "run", tmp_path / "out", format="gguf", llama_cpp=llama_cpp)
    assert not (llama_cpp / "merged").exists()


def test_other_families_budgets_become_llama_cpps_numbers(checkpoints):
    plan = plan_images(asked(checkpoints("intern-s1-mini"), image_tokens=20), "interns1")
    assert plan.config == {"min_dynamic_patch": 1, "max_dynamic_patch": 4}
    assert "choose their grid by an image's size" in plan.differences[0]
    plan = plan_images(asked(checkpoints("qwen2.5-omni"), image_tokens=20), "qwen2_5_omni")
    assert plan.keys == {"clip.vision.image_min_pixels": 3136, "clip.vision.image_max_pixels": 20 * 28 * 28}
    assert plan.flags == ["--image-min-tokens", "4", "--image-max-tokens", "20"]
    assert "`<|vision_start|>`, which is plain text" in plan.differences[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llava-onevision", {"llama_cpp": None}, "does not take models of type llava_onevision"),
        ("minicpm-v-4.5", {}, "does not take models of type minicpmv"),
        ("deepseek-v4-vision", {}, "does not take models of type deepseek_v4: it reads their experts only"),
        ("qwen2.5-omni", {}, r"does not take models of type qwen2_5_omni \(Qwen2_5OmniModel\). A newer"),
        ("smolvlm", {"llama_cpp": None}, "not on the PATH. Get it with `git clone"),
        ("smolvlm", {"llama_cpp": "absent"}, "is not in .*absent. Get it with"),
        ("smolvlm", {"quantize": "4bit"}, "llama-quantize"),
        ("smolvlm", {"format": "safetensors"}, "Pass `--format gguf`"),
    ],
)
def test_refusals_leave_nothing(checkpoints, llama_cpp, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        polyvlm.export(
            checkpoints(name).folder, tmp_path / "out", **{"format": "gguf", "llama_cpp": llama_cpp} | options
        )
    assert [path.name for path in tmp_path.iterdir()] == ["llama.cpp"]
    assert not (llama_cpp / "merged").exists()


def test_overwriting_keeps_what_no_export_wrote_and_a_failure_keeps_all(smolvlm, llama_cpp, tmp_path, monkeypatch):
    out, options = tmp_path / "out", {"format": "gguf", "llama_cpp": llama_cpp, "overwrite": True}
    out.mkdir()
    (out / "model.gguf").write_text("mine")
    with pytest.raises(InputError, match=r"holds model\.gguf, which no export wrote"):
        polyvlm.export(smolvlm.folder, out, **options)
    (out / "model.gguf").rename(out / "mine.gguf")
    polyvlm.export(smolvlm.folder, out, **options)
    (out / "Modelfile").write_text("edited")
    with pytest.warns(UserWarning, match="Modelfile is kept"):
        polyvlm.export(smolvlm.folder, out, dtype="bfloat16", **options)
    before = contents(out)
    assert (before["mine.gguf"], before["Modelfile"]) == (b"mine", b"edited")
    assert b"bf16" in before["model.gguf"]

    with monkeypatch.context() as patch:  # This server ends at once, as one does that cannot read the files.
        patch.setattr(LlamaCpp, "find", lambda folder: LlamaCpp(folder / CONVERTER, sys.executable))
        with pytest.raises(RuntimeError, match=r"failed its check in .* nothing was written"):
            polyvlm.export(smolvlm.folder, out, **options)
    (llama_cpp / CONVERTER).write_text("raise NotImplementedError('BPE pre-tokenizer was not recognized')")
    with pytest.raises(RuntimeError, match=r"nothing was written: .*pre-tokenizer was not recognized"):
        polyvlm.export(smolvlm.folder, out, **options)
    assert contents(out) == before


def test_a_push_replaces_the_earlier_export_and_takes_no_other_modelfile(smolvlm, llama_cpp, hub, tmp_path):
    first = polyvlm.export(smolvlm.folder, tmp_path / "first", "base", check=False)
    (first / "Modelfile").write_text("mine")
    polyvlm.export(first, push="me/model")
    assert "Modelfile" not in hub.files["me/model"]
    out = polyvlm.export(smolvlm.folder, tmp_path / "out", format="gguf", llama_cpp=llama_cpp, push="me/model")
    assert hub.files["me/model"] == contents(out)
    assert "llama-server -m model.gguf --mmproj mmproj.gguf" in (out / "README.md").read_text()
