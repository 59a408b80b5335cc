"""MiniCPM-V's versions, slicing and tokenizers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from polyvlm import InputError
from polyvlm.configs.minicpm_v import MiniCPMVConfig
from polyvlm.modeling.minicpm_v.vision import buckets
from polyvlm.processors.minicpm_v.slicing import MiniCPMVImageProcessor

from ..helpers import (
    GREEDY,
    assert_close,
    encode,
    image,
    official_shapes,
    pattern,
    pil_image,
    read_json,
    reply,
    user,
    without,
)


@pytest.mark.parametrize(
    ("size", "overview", "grid", "cell"),
    [
        ((300, 200), (546, 364), None, None),
        ((448, 448), (448, 448), None, None),
        ((449, 448), (448, 448), (2, 1), (322, 630)),
        ((640, 480), (518, 392), (2, 1), (364, 546)),
        ((1920, 1080), (602, 336), (4, 2), (420, 476)),
        ((1344, 1344), (448, 448), (3, 3), (448, 448)),
        ((100, 3000), (84, 2450), (1, 3), (140, 1414)),
    ],
)
def test_slicing_at_the_released_sizes(size, overview, grid, cell):
    views, found = MiniCPMVImageProcessor().slice(pil_image(*size), 9)
    assert found == grid
    assert [view.size for view in views] == [overview] + [cell] * (grid[0] * grid[1] if grid else 0)


def test_position_buckets_round_as_in_training():
    differing = [n for n in range(1, 101) if buckets(n, 70).tolist() != [70 * index // n for index in range(n)]]
    assert differing == [25, 49, 50, 55, 58, 77, 82, 86, 94, 98, 100]


@pytest.mark.parametrize(
    ("name", "version", "decoder"),
    [
        ("MiniCPM-V-2", "2.0", "granite"),
        ("MiniCPM-Llama3-V-2_5", "2.5", "llama"),
        ("MiniCPM-V-2_6", "2.6", "qwen2"),
        ("MiniCPM-V-4", "4.0", "llama"),
        ("MiniCPM-o-2_6", "2.6", "qwen2"),
    ],
)
def test_real_configs_are_read_and_written_back(name, version, decoder, shared, tmp_path):
    config = AutoConfig.from_pretrained(shared / "checkpoints" / name)
    assert (config.release.name, config.get_text_config().model_type) == (version, decoder)
    config.save_pretrained(tmp_path)
    original = read_json(shared / "checkpoints" / name / "config.json")
    assert read_json(tmp_path / "config.json") == without(original, "_name_or_path")
    assert official_shapes(type(config)(**config.to_dict()).to_dict()) == official_shapes(original)


@pytest.mark.parametrize("name", ["MiniCPM-V-2_6", "MiniCPM-o-2_6"])
def test_real_configs_without_a_tensor_list_give_the_names_of_their_golden(name, shared):
    golden = load_file(shared / "goldens/minicpm-v-2.6/checkpoint/model.safetensors")
    shapes = official_shapes(read_json(shared / "checkpoints" / name / "config.json"))
    assert {tensor for tensor, _ in shapes} == set(map(pattern, golden))
    assert shapes["vpm.encoder.layers.N.mlp.fc1.weight", (4304, 1152)] == 27
    assert shapes["resampler.kv_proj.weight", (3584, 1152)] == 1


def test_version_rules():
    assert MiniCPMVConfig().release.name == "2.5"
    assert MiniCPMVConfig(version=4).release.name == "4.0"
    with pytest.raises(ValueError, match=r"3\.0 is not supported"):
        MiniCPMVConfig(version=3.0)
    with pytest.raises(ValueError, match=r"1\.0"):
        MiniCPMVConfig(vision_encoder="vit_so400m_patch14_siglip_384.webli")


def test_decoder_keys_have_one_value(minicpm):
    config = AutoConfig.from_pretrained(minicpm.folder, num_hidden_layers=1)
    config.vocab_size = 999
    assert (config.text_config.vocab_size, config.num_hidden_layers, len(config.text_config.layer_types)) == (999, 1, 1)


def test_minicpm_o_loads_without_hearing_and_speech(checkpoints, tmp_path):
    omni = checkpoints("minicpm-o-2.6")
    shutil.copytree(omni.folder, tmp_path, dirs_exist_ok=True)
    others = {
        name: torch.ones(2) for name in ("apm.conv1.bias", "audio_projection_layer.linear1.bias", "tts.emb.weight")
    }
    save_file(load_file(omni.folder / "model.safetensors") | others, tmp_path / "model.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, init_tts=True, output_loading_info=True)
    assert not any(report.values())
    batch = omni.inputs(omni.conversations())
    assert_close(model(**batch).logits, omni.model(**batch).logits)


@pytest.mark.parametrize("version", ["2.0", "2.5", "2.6", "4.0", "4.5"])
def test_tokenizers_keep_what_the_authors_code_loses(version, shared):
    tokenizer = AutoTokenizer.from_pretrained(
        shared / f"goldens/minicpm-v-{version}/checkpoint", trust_remote_code=True
    )
    assert tokenizer.convert_tokens_to_ids("<image>") in tokenizer("<image>").input_ids
    assert tokenizer.pad_token_id in tokenizer.all_special_ids
    ids = tokenizer(f"Yes!<box>1</box>{tokenizer.eos_token}").input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True).replace(" ", "") == "Yes!<box>1</box>"


def test_grounding_tags_in_a_question_stay_tokens(minicpm):
    assert (
        minicpm.processor.tokenizer.convert_tokens_to_ids("<box>") in minicpm.inputs([user("<box>1</box>")]).input_ids
    )


@pytest.mark.parametrize("version", ["2.0", "2.6"])
def test_only_delimited_runs_are_filled(version, checkpoints):
    tiny = checkpoints(f"minicpm-v-{version}")
    chats = [[user("<unk><unk>", image(90, 60))], [user("a <unk>")]]
    batch = tiny.inputs(chats, sanitize_control_tokens=False)
    placeholder = tiny.processor.tokenizer.convert_tokens_to_ids("<unk>")
    assert ((batch.input_ids == placeholder) & (batch.mm_token_type_ids == 0) & (batch.attention_mask == 1)).sum() == 3
    assert_close(tiny.model(**without(batch, "mm_token_type_ids")).logits, tiny.model(**batch).logits)


def test_2_0_tells_its_placeholders_from_padding_without_a_mask(checkpoints):
    tiny = checkpoints("minicpm-v-2.0")
    batch, settings = (
        tiny.inputs(tiny.conversations()),
        GREEDY | {"pad_token_id": tiny.processor.tokenizer.pad_token_id},
    )
    assert tiny.model.generate(**without(batch, "attention_mask"), **settings).equal(
        tiny.model.generate(**batch, **settings)
    )


def test_2_5_sees_its_padding_unless_the_config_says_otherwise(checkpoints):
    tiny = checkpoints("minicpm-v-2.5")
    alone, with_longer = (tiny.inputs([user(image(30, 30), *more)]) for more in ([], [image(4, 400)]))

    def change(model):
        first, second = (model.get_image_features(**inputs).pooler_output[0] for inputs in (alone, with_longer))
        return (first - second).abs().max()

    assert change(tiny.model) > 1e-2
    assert change(tiny.load(batch_vision_input=False)) < 1e-5


def test_settings_can_be_overridden_and_are_saved(minicpm, tmp_path):
    chat = [user(image(200, 130))]
    AutoProcessor.from_pretrained(minicpm.folder, max_slice_nums=2).save_pretrained(tmp_path)
    assert read_json(tmp_path / "preprocessor_config.json")["max_slice_nums"] == 2
    assert encode(AutoProcessor.from_pretrained(tmp_path), chat).image_num_views.item() == 3
    assert minicpm.inputs(chat, max_slice_nums=1).image_num_views.item() == 1
    assert minicpm.inputs([user(image(200, 130) | {"max_slice_nums": 1})]).image_num_views.item() == 1

    whole = encode(AutoProcessor.from_pretrained(minicpm.folder, slice_mode=False), chat)
    assert whole.image_views[:, :2].tolist() == [[130 // 14, 200 // 14]]


def test_2_0_has_no_system_role(checkpoints):
    with pytest.raises(InputError, match="no system role"):
        checkpoints("minicpm-v-2.0").inputs([{"role": "system", "content": "Be brief."}, user("Hi"), reply("Yes")])
