"""The testers that transformers' model and config mixins need: a tiny config and a batch with media, per family."""

import copy
import unittest
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from polyvlm.loading.load import parse_config
from polyvlm.modeling.extended import extend_backbone

from ..helpers import encode, image, user, video, without
from ..tiny import TINY_MODELS
from ..tiny.qwen2_5_omni import audio_part

BATCH_SIZE = 3
SPARE_TOKENS = 20  # The tests of resizing take the last 15 ids for ordinary text.
# Their official checkpoints hold weights that get no gradient, in transformers' classes too.
WITH_UNUSED_WEIGHTS = ("llava_onevision", "qwen2_5_omni", "deepseek_v4")
CONFIG_TESTS = (
    "create_and_test_config_common_properties",
    "create_and_test_config_to_json_string",
    "create_and_test_config_to_json_file",
    "create_and_test_config_from_and_save_pretrained",
    "create_and_test_config_from_and_save_pretrained_subfolder",
    "create_and_test_config_from_and_save_pretrained_composite",
    "create_and_test_config_with_num_labels",
    "create_and_test_config_from_pretrained_custom_kwargs",
    "check_config_arguments_init",
    "check_config_can_be_init_without_params",
)


@dataclass
class Subject:
    """The classes under test, with what the mixins ask their tester for."""

    classes: tuple[type, ...]
    config: transformers.PreTrainedConfig
    batch: dict
    text_batch: dict
    media: dict[str, dict]  # Per modality, the arguments of `get_<modality>_features`.
    config_arguments: dict = field(default_factory=dict)  # What the config class cannot do without.

    batch_size = BATCH_SIZE
    num_hidden_layers = 2  # In every decoder and tower.
    is_training = True

    def __post_init__(self):
        text = self.config.get_text_config()
        self.hidden_size, self.num_attention_heads = text.hidden_size, text.num_attention_heads
        self.seq_length = self.batch["input_ids"].shape[1]

    def get_config(self):
        return copy.deepcopy(self.config)

    def prepare_config_and_inputs_for_common(self):
        return self.get_config(), copy.deepcopy(self.batch)


def text_section(values):
    return values.get("thinker_config", values).get("text_config", values)


def tiny_config(name):
    """The content of a config.json with two layers in each part, and the processor."""
    is_deepseek = TINY_MODELS[name].routes_by_ids
    values, processor = TINY_MODELS[name].build()
    if is_deepseek:
        values |= {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0]}
    else:
        text_section(values)["vocab_size"] += SPARE_TOKENS
    text_section(values)["max_position_embeddings"] = 256  # The tests of RoPE run more tokens than this.
    if "thinker_config" in values:
        values["thinker_config"]["vision_config"]["depth"] = 2
    return values, processor


def our_subject(name):
    values, processor = tiny_config(name)
    config = parse_config(values, name)
    head = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    parts = {
        "image": lambda seed: image(56, 56, seed),
        "video": lambda seed: video(2, seed),
        "audio": lambda seed: audio_part(0.2, seed),
    }

    def batch_of(*modalities):
        chats = [[user(*(parts[kind](seed) for kind in modalities), f"Why {seed}?")] for seed in range(BATCH_SIZE)]
        return dict(encode(processor, chats))

    per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    return Subject(
        (head, extend_backbone(head.backbone_class)),
        config,
        batch_of(*(kind for kind in config.supported_modalities if kind != "video")),
        batch_of(),
        {kind: without(batch_of(kind), *per_token) for kind in config.supported_modalities},
        {"vision_n_layers": 2} if TINY_MODELS[name].routes_by_ids else {},
    )


def by_item(pixels, *shape):
    """transformers' processors give each image or video an axis of its own."""
    return pixels.view(BATCH_SIZE, -1, *shape)


def onevision_inputs(inputs):
    converted = {name: inputs[name] for name in inputs.keys() & {"input_ids", "attention_mask", "image_sizes"}}
    pixels = inputs.keys() & {"pixel_values", "pixel_values_videos"}
    return converted | {name: by_item(inputs[name], 3, 44, 44) for name in pixels}


def idefics3_inputs(inputs):
    converted = {name: inputs[name] for name in inputs.keys() & {"input_ids", "attention_mask"}}
    return converted | {name: by_item(inputs[name], 3, 24, 24) for name in inputs.keys() & {"pixel_values"}}


def internvl_inputs(inputs):
    return {name: inputs[name] for name in inputs.keys() & {"input_ids", "attention_mask", "pixel_values"}}


def thinker_inputs(inputs):
    converted = {name: value for name, value in inputs.items() if "_num_" not in name and "times" not in name}
    if "input_features" in inputs:
        converted["input_features"] = mel = by_item(inputs["input_features"], 128).mT.contiguous()
        converted["feature_attention_mask"] = torch.ones_like(mel[:, 0], dtype=torch.long)
    return converted


@dataclass(frozen=True)
class Stock:
    """transformers' classes for the same architecture, and how our config and inputs become theirs."""

    classes: tuple[str, ...]
    inputs: Callable[[dict], dict] | None  # None for a model that takes only text.
    config: Callable[[dict], dict] = dict

    def subject(self, name, ours):
        classes = tuple(getattr(transformers, class_name) for class_name in self.classes)
        config = classes[0].config_class(**without(self.config(tiny_config(name)[0]), "model_type", "architectures"))
        text = without(ours.text_batch, "mm_token_type_ids")
        if self.inputs is None:
            return Subject(classes, config, text, text, {})
        media = {kind: self.inputs(inputs) for kind, inputs in ours.media.items()}
        return Subject(classes, config, self.inputs(ours.batch), text, media)


def internvl_config(values):
    return values | {"vision_config": without(values["vision_config"], "model_type"), "tie_word_embeddings": False}


INTERNVL = Stock(("InternVLForConditionalGeneration", "InternVLModel"), internvl_inputs, internvl_config)
STOCK = {
    "smolvlm": Stock(("Idefics3ForConditionalGeneration", "Idefics3Model"), idefics3_inputs),
    "llava-onevision": Stock(("LlavaOnevisionForConditionalGeneration", "LlavaOnevisionModel"), onevision_inputs),
    "intern-s1-mini": INTERNVL,
    "intern-s1-moe": INTERNVL,
    "qwen2.5-omni": Stock(
        ("Qwen2_5OmniThinkerForConditionalGeneration",), thinker_inputs, lambda values: values["thinker_config"]
    ),
    "deepseek-v4-vision": Stock(("DeepseekV4ForCausalLM", "DeepseekV4Model"), None),
}


def build_test_class(common_tests, subject):
    """A `unittest` class with the tests of both mixins for `subject`."""
    modeling, configuration = common_tests("test_modeling_common"), common_tests("test_configuration_common")

    class Tests(modeling.ModelTesterMixin, modeling.GenerationTesterMixin, unittest.TestCase):
        all_model_classes = subject.classes
        _is_composite = bool(subject.config.sub_configs)
        test_can_init_all_missing_weights_before_2023 = True  # The mixin reads a model's age from a copyright line.
        test_all_params_have_gradient = not subject.config.model_type.startswith(WITH_UNUSED_WEIGHTS)

        def setUp(self):
            transformers.set_seed(0)
            self.model_tester = copy.copy(subject)
            if "eager_matches_sdpa" in self.id():  # These tests keep only the ids and the mask.
                self.model_tester.batch = subject.text_batch

        def _image_features_prepare_config_and_inputs(self):
            return subject.get_config(), dict(subject.media["image"])

        def _video_features_prepare_config_and_inputs(self):
            if "video" not in subject.media:
                self.skipTest("this version takes no video")
            return subject.get_config(), dict(subject.media["video"])

        def _audio_features_prepare_config_and_inputs(self):
            return subject.get_config(), dict(subject.media["audio"])

    def config_test(method):
        def test(self):
            config_class, arguments = type(subject.config), subject.config_arguments
            getattr(configuration.ConfigTester(self, config_class, has_text_modality=False, **arguments), method)()

        return test

    for method in CONFIG_TESTS:
        setattr(Tests, f"test_config{method.partition('_config')[2]}", config_test(method))
    return Tests
