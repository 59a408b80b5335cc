"""transformers' `ProcessorTesterMixin` on every family's processor, and on transformers' own where there is one."""

import re
import sys
import unittest
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from ..helpers import pil_image, write_video
from ..processors.media.files import audio_file
from .outcome import run_tests
from .page import counts, differences

pytestmark = pytest.mark.slow

FAMILIES = {
    "LLaVA-OneVision": "llava-onevision",
    "MiniCPM-V 2.6": "minicpm-v-2.6",
    "MiniCPM-V 4.5": "minicpm-v-4.5",
    "Intern-S1": "intern-s1-mini",
    "Qwen2.5-Omni": "qwen2.5-omni",
    "DeepSeek-V4": "deepseek-v4-vision",
    "SmolVLM": "smolvlm",
    "SmolVLM2": "smolvlm2",
}
# For each row of the table of differences in docs/transformers.md: the tests that may fail, and with which error.
DIFFERENCES = {
    "Packed media": (r"test_apply_chat_template_(image|(decoded_)?video|audio)_\w+", r"AssertionError: \d+ != \d+"),
    "Unknown options": (
        r"test_model_input_names|test_flat_kwarg_applied_when_modality_dict_lacks_it",
        "the option `do_sample_frames` is unknown",
    ),
    "Settings from the config": ("test_tokenizer_decode_defaults", "'model_version'|the model's `vocab_size`"),
    "No character offsets": ("test_apply_chat_template_assistant_mask", r"(?s)reference = .*NoneType"),
}
VIDEO_FRAMES, VIDEO_RATE = 11, 30  # As in the clip that the mixin's counts of frames are for.


@pytest.fixture(scope="module")
def mixin(common_tests, tmp_path_factory):
    """The mixin, which gets a generated file for each URL of transformers' test media."""
    folder = tmp_path_factory.mktemp("media")

    def url_to_local_path(url):
        if not (path := folder / Path(url).name).exists():
            if path.suffix == ".mp4":
                write_video(path, VIDEO_FRAMES, VIDEO_RATE)
            elif path.suffix in (".mp3", ".wav"):
                audio_file(path, "libmp3lame" if path.suffix == ".mp3" else "pcm_s16le", 16000, 0.5)
            else:
                pil_image(64, 48).save(path)
        return str(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fetch_hub_objects_for_ci", SimpleNamespace(url_to_local_path=url_to_local_path))
        return common_tests("test_processing_common").ProcessorTesterMixin


def stock_processor(name, ours):
    """transformers' processor for the same architecture with the same parts, or None."""
    parts = {attribute: getattr(ours, attribute) for attribute in (*ours.get_attributes(), "chat_template")}
    if name == "intern-s1-mini":
        videos = transformers.InternVLVideoProcessor(size=dict(ours.image_processor.size))
        return transformers.InternVLProcessor(**parts, video_processor=videos, **settings_of(ours))
    stock = getattr(transformers, type(ours).__name__, None)
    return stock and stock(**parts, **settings_of(ours))


def settings_of(processor):
    """The constructor's arguments that follow from the model's config."""
    names = ("num_image_tokens", "image_seq_len", "image_seq_length", "model_version", "vocab_size")
    names += ("vision_patch_size", "vision_downsample_ratio", "vision_max_n_token", "vision_min_pixels")
    names += ("vision_max_wh_ratio",)
    return {name: getattr(processor, name) for name in names if hasattr(processor, name)}


def make_tester(mixin, processor, markers):
    """A test case whose prompts have a marker for each item, and whose inputs are those that `processor` takes."""

    class Tester(mixin, unittest.TestCase):
        processor_class = type(processor)
        images_text_kwargs_max_length = images_unstructured_max_length = 1000
        videos_text_kwargs_max_length = videos_unstructured_max_length = 1000
        audio_text_kwargs_max_length = audio_unstructured_max_length = 1000
        chat_template_max_length = 1000
        videos_input_name = (
            "pixel_values" if isinstance(processor, transformers.InternVLProcessor) else "pixel_values_videos"
        )

        def setUp(self):
            if self._testMethodName == "test_processor_with_multiple_inputs" and not hasattr(
                processor, "video_processor"
            ):
                self.video_token = ""  # This test passes no video then.

        @classmethod
        def _setup_from_components(cls):
            return processor

        @classmethod
        def _setup_test_attributes(cls, processor):
            for modality, marker in markers.items():
                setattr(cls, f"{modality}_token", marker)

        @staticmethod
        def prepare_processor_dict():
            return settings_of(processor)

        def prepare_videos_inputs(self, batch_size=None):
            return super().prepare_videos_inputs(batch_size) if "video" in markers else None

        def prepare_audio_inputs(self, batch_size=None):
            return super().prepare_audio_inputs(batch_size) if "audio" in markers else None

    return Tester


def is_deliberate(test, traceback):
    return any(re.fullmatch(tests, test) and re.search(error, traceback) for tests, error in DIFFERENCES.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_processor_mixin(family, mixin, checkpoints):
    processor = checkpoints(FAMILIES[family]).processor
    ours = run_tests(make_tester(mixin, processor, processor.markers))
    assert not {test: traceback for test, traceback in ours.failed.items() if not is_deliberate(test, traceback)}

    row = [len(ours.passed), len(ours.failed), len(ours.skipped)]
    if stock := stock_processor(FAMILIES[family], processor):
        markers = {
            modality: marker for modality, marker in processor.markers.items() if hasattr(stock, f"{modality}_token")
        }
        theirs = run_tests(make_tester(mixin, stock, markers))
        row += [f"`{type(stock).__name__}`", len(theirs.passed), len(theirs.failed), len(theirs.skipped)]
    assert list(map(str, row)) == list(filter(None, counts("Processors", family)))


def test_each_exclusion_is_a_row_of_the_docs():
    assert DIFFERENCES.keys() <= differences()
