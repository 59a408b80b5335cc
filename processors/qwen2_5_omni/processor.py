"""Qwen2.5-Omni's processor. Pixels and mel frames come from transformers' Qwen2-VL and Whisper preprocessors."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import BaseImageProcessor, BaseVideoProcessor, BatchFeature, PreTrainedTokenizerBase
from transformers.feature_extraction_sequence_utils import SequenceFeatureExtractor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from ...configs.qwen2_5_omni import Qwen2_5OmniConfig, audio_tokens
from ...utils.errors import InputError, located, require_integer
from ..core.family import FamilyProcessor
from ..core.marks import SPAN, any_of
from ..core.messages import Media, Message, Options
from ..core.options import AUDIO_FLAGS, BUDGET_OPTIONS, PIXEL_OPTIONS, VIDEO_OPTIONS, pixel_options
from ..core.sequences import Item, Span
from ..media.audio import read_audio, read_track
from ..media.sampling import Timeline, check_sampling
from ..media.sources import describe, holds_samples, open_source
from ..media.video import Video, count_frames, holds_frames
from .time import frame_pair_times, weave

DEFAULT_FPS = 2.0
MAX_FRAMES = 128  # From a video file, unless sampling is asked for.
MAX_VIDEO_TOKENS = 16384  # The frames of such a file are shrunk to fit.
FRAME_PIXELS = (128 * 28 * 28, 768 * 28 * 28)  # The checkpoints' files hold the limits for images only.
_MAX_ASPECT = 200  # transformers' preprocessors refuse a thinner strip.
_LONGEST_STRIP = 50_000  # Widened, a longer one would have more pixels than any image keeps.
_AREA_OPTIONS = ("min_pixels", "max_pixels")


class Clip(NamedTuple):
    video: Video
    fps: float
    audio: np.ndarray | None


# `AutoProcessor` finds a class by the name in the checkpoint's files.
class Qwen2_5OmniProcessor(FamilyProcessor):
    """Takes images, videos and audio clips in any order. With `use_audio_in_video`, a video brings its own audio."""

    config_class = Qwen2_5OmniConfig
    media_options = {
        "image": (*BUDGET_OPTIONS, *_AREA_OPTIONS, *PIXEL_OPTIONS),
        "video": (*_AREA_OPTIONS, *PIXEL_OPTIONS, *VIDEO_OPTIONS, *AUDIO_FLAGS, "audio_track", "sampling_rate"),
        "audio": ("sampling_rate",),
    }
    media_input_names = {
        "image": ("pixel_values", "image_grid_thw"),
        "video": ("pixel_values_videos", "video_grid_thw", "video_patch_times"),
        "audio": ("input_features", "audio_num_frames"),
    }
    detail_options = _AREA_OPTIONS
    preprocessor_options = (*_AREA_OPTIONS, *PIXEL_OPTIONS, "sampling_rate")

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        video_processor: BaseVideoProcessor,
        feature_extractor: SequenceFeatureExtractor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
        position_id_per_seconds: int = 25,
        seconds_per_chunk: float = 2,
    ) -> None:
        self.position_id_per_seconds, self.seconds_per_chunk = position_id_per_seconds, seconds_per_chunk
        self.image_token, self.video_token, self.audio_token = (
            getattr(tokenizer, f"{modality}_token", None) for modality in ("image", "video", "audio")
        )
        super().__init__(image_processor, video_processor, feature_extractor, tokenizer, chat_template=chat_template)

    def __call__(  # type: ignore[override]
        self, text: object = None, images: object = None, videos: object = None, audio: object = None, **kwargs: Any
    ) -> BatchFeature:
        """As the base class, with the argument order of transformers' class of this name."""
        return super().__call__(images, text, videos, audio, **kwargs)

    @classmethod
    def read_settings(cls, config: Qwen2_5OmniConfig) -> dict[str, Any]:
        return {name: getattr(config, name) for name in ("position_id_per_seconds", "seconds_per_chunk")}

    @property
    def markers(self) -> dict[str, str]:
        return {modality: getattr(self.tokenizer, f"{modality}_token") for modality in self.media_options}

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return tuple(name for name in super().option_names() if name != "audio_track")  # It belongs to one video.

    def parse(self, conversation: object) -> list[Message]:
        # The template joins texts with nothing between, so two of them could spell a control token together.
        def joined(parts: list[Any]) -> list[Any]:
            runs = groupby(parts, key=lambda part: isinstance(part, str))
            return [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]

        return [message | {"content": joined(message["content"])} for message in super().parse(conversation)]

    def distribute_media(
        self, prompts: Sequence[str], inputs: dict[str, object], options: Options
    ) -> list[list[Media]]:
        """With `use_audio_in_video`, `audio` may hold each video's track too, in the order of the prompt."""
        distribute, video, audio = super().distribute_media, self.markers["video"], self.markers["audio"]
        with suppress(InputError):
            clips = distribute(
                [prompt.replace(video, audio) for prompt in prompts], {"audio": inputs["audio"]}, options
            )
            places = [any_of((video, audio)).findall(prompt) for prompt in prompts]
            if any(map(options.get, AUDIO_FLAGS)) and list(map(len, clips)) == list(map(len, places)):
                media = distribute(prompts, inputs | {"audio": None}, options)
                for items, markers, sounds in zip(media, places, clips, strict=True):
                    tracks = [sound for marker, sound in zip(markers, sounds, strict=True) if marker == video]
                    for item, track in zip([item for item in items if item.modality == "video"], tracks, strict=False):
                        item.options["audio_track"] = track.source
                    items += [sound for sound in sounds if sound not in tracks]
                return media
        return distribute(prompts, inputs, options)

    # Loading.

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        indices = timeline.every(options.get("fps", DEFAULT_FPS))
        return indices if "fps" in options or len(indices) <= MAX_FRAMES else timeline.spread(MAX_FRAMES)

    def load_media(self, media: Media, options: Options) -> object:
        if media.modality == "image":
            return super().load_media(media, options)
        if media.modality == "audio":
            return self._load_audio(media.source, options)
        with ExitStack() as stack:
            if not holds_frames(media.source):  # Frames and audio come from one download, or one pass over a stream.
                with located(f"video {describe(media.source)}"):
                    media = replace(media, source=stack.enter_context(open_source(media.source)))
            return self._load_clip(media, options)

    def _load_clip(self, media: Media, options: Options) -> Clip:
        fps = options.get("fps", DEFAULT_FPS)
        check_sampling(None, fps)
        if holds_frames(media.source) and getattr(media.source, "times", None) is None:
            # For a list of frames, `fps` states their rate and does not sample them.
            video = self.load_frames(media, {name: value for name, value in options.items() if name != "fps"})
            fps *= len(video.frames) / count_frames(media.source)
        else:
            video = self.load_frames(media, options)

        audio, heard = None, next((options[name] for name in AUDIO_FLAGS if name in options), None)
        if heard and "audio_track" in options:
            audio = self._load_audio(options["audio_track"], options)
        elif heard and not holds_frames(media.source):
            audio = read_track(media.source, self.feature_extractor.sampling_rate, self._check_seconds)
        elif heard is None and "audio_track" in options:
            warnings.warn("A video's `audio_track` is not heard without `use_audio_in_video=True`.", stacklevel=1)
        return Clip(video, fps, audio)

    def _load_audio(self, source: object, options: Options) -> np.ndarray:
        if "sampling_rate" in options and holds_samples(source):
            source = {"array": source, "sampling_rate": options["sampling_rate"]}
        return read_audio(source, self.feature_extractor.sampling_rate, self._check_seconds)

    def _check_seconds(self, seconds: float) -> None:
        length = self._audio_tokens(round(seconds * self.feature_extractor.sampling_rate))
        if length > (limit := self.tokenizer.model_max_length):
            raise InputError(
                f"it lasts at least {seconds:.0f} s, and the model's {limit} tokens hold "
                f"{seconds * limit / length:.0f} s. Split it into shorter parts."
            )

    # Counting.

    def count_tokens(self, media: Media, options: Options) -> int:
        if media.modality == "audio":
            return self._audio_tokens(len(media.loaded))
        if media.modality == "image":
            return self._area_tokens(media.loaded.size, self._image_limits(options))
        frames, audio = media.loaded.video.frames, media.loaded.audio
        per_patch = self._area_tokens(frames.shape[1:3], self._frame_limits(media, options))
        return self._temporal_patches(media) * per_patch + (0 if audio is None else self._audio_tokens(len(audio)))

    def least_image_tokens(self, options: Options) -> int:
        return math.ceil(self._image_limits({})["shortest_edge"] / self._token_side**2)

    def untiled_image_tokens(self, options: Options) -> int:
        return self._image_limits(options)["longest_edge"] // self._token_side**2

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        """Only an image below the model's least area is ever enlarged."""
        most = self._image_limits(options)["longest_edge"]
        pixels = int(min(most, budget * self._token_side**2))
        # A strip's short side, and both sides of an image that is enlarged, are rounded up beyond the limit.
        while self._area_tokens(size, self._image_limits(options | {"max_pixels": pixels})) > budget:
            pixels = pixels * 9 // 10
        return {} if pixels == most else {"max_pixels": pixels}

    @property
    def _token_side(self) -> int:
        return self.image_processor.patch_size * self.image_processor.merge_size

    def _area_tokens(self, size: tuple[int, ...], limits: dict[str, int]) -> int:
        return math.prod(smart_resize(*_widened(size), self._token_side, *limits.values())) // self._token_side**2

    def _audio_tokens(self, samples: int) -> int:
        return audio_tokens(math.ceil(samples / self.feature_extractor.hop_length))

    def _temporal_patches(self, media: Media) -> int:
        return math.ceil(len(media.loaded.video.frames) / self.video_processor.temporal_patch_size)

    def _image_limits(self, options: Options) -> dict[str, int]:
        """The bounds on the area of an image."""
        size = self.image_processor.size
        return _override_limits(options, size["shortest_edge"], size["longest_edge"])

    def _frame_limits(self, media: Media, options: Options) -> dict[str, int]:
        (min_pixels, max_pixels), videos = FRAME_PIXELS, self.video_processor
        if not holds_frames(media.source) and not options.keys() & set(VIDEO_OPTIONS):
            per_patch = MAX_VIDEO_TOKENS // self._temporal_patches(media)
            max_pixels = min(max_pixels, per_patch * (videos.patch_size * videos.merge_size) ** 2)
        return _override_limits(options, min_pixels, max_pixels)

    # Expansion.

    def prepare(self, media: Media, options: Options) -> Item:
        with located(f"{media.modality} {describe(media.source)}"):
            if media.modality == "audio":
                tensors, length = self._audio(media.loaded)
                return Item(SPAN, [self._span("audio", length)], tensors)
            return (self._image if media.modality == "image" else self._video)(media, options)

    def _span(self, modality: str, length: int) -> Span:
        return Span(modality, self.markers[modality], length)

    def _image(self, media: Media, options: Options) -> Item:
        images = self.image_processor
        size = self._image_limits(options)
        tensors = dict(images([_widen(media.loaded)], size=size, return_tensors="pt", **pixel_options(options)))
        length = int(tensors["image_grid_thw"].prod()) // images.merge_size**2
        return Item(SPAN, [self._span("image", length)], tensors)

    def _video(self, media: Media, options: Options) -> Item:
        clip, videos = media.loaded, self.video_processor
        times = frame_pair_times(clip.video, clip.fps, videos.temporal_patch_size, self.position_id_per_seconds)
        frames = np.require(clip.video.frames, requirements=("C", "W"))
        if _widened(frames.shape[1:3]) != frames.shape[1:3]:
            frames = np.stack([np.asarray(_widen(Image.fromarray(frame))) for frame in frames])
        pixels = videos(
            [torch.from_numpy(frames).permute(0, 3, 1, 2)],
            size=self._frame_limits(media, options),
            input_data_format="channels_first",
            do_sample_frames=False,
            return_tensors="pt",
            **pixel_options(options),
        )
        # Whole numbers, because `.to(dtype)` would round transformers' `video_second_per_grid`.
        tensors = {
            "video_patch_times": times,
            **{key: pixels[key] for key in ("pixel_values_videos", "video_grid_thw")},
        }
        per_patch = int(pixels["video_grid_thw"][0, 1:].prod()) // videos.merge_size**2
        if clip.audio is None:
            return Item(SPAN, [self._span("video", len(times) * per_patch)], tensors)

        audio, length = self._audio(clip.audio)
        runs = weave(times, per_patch, length, int(self.position_id_per_seconds * self.seconds_per_chunk))
        text = self.tokenizer.audio_bos_token + SPAN * len(runs) + self.tokenizer.audio_eos_token
        return Item(text, [self._span(*run) for run in runs], tensors | audio)

    def _audio(self, samples: np.ndarray) -> tuple[dict[str, torch.Tensor], int]:
        """The model inputs for an audio clip, and its number of tokens."""
        mel = self.feature_extractor
        frames = math.ceil(len(samples) / mel.hop_length)
        length, seconds = audio_tokens(frames), len(samples) / mel.sampling_rate
        if length == 0:
            shortest = 2000 * mel.hop_length // mel.sampling_rate
            raise InputError(f"it lasts {1000 * seconds:.0f} ms and gives no token. Pass more than {shortest} ms.")
        # The model was trained on clips followed by minutes of zeros. No frame reaches beyond these few.
        padded = np.pad(samples, (0, frames * mel.hop_length - len(samples) + 2 * mel.n_fft))
        features = mel(padded, sampling_rate=mel.sampling_rate, max_length=len(padded), return_tensors="pt")
        mel_frames = features["input_features"][0].T[:frames]
        return {"input_features": mel_frames, "audio_num_frames": torch.tensor([frames])}, length


def _override_limits(options: Options, min_pixels: int, max_pixels: int) -> dict[str, int]:
    for name in options.keys() & set(_AREA_OPTIONS):
        require_integer(name, options[name])
    if "max_pixels" in options:
        max_pixels = options["max_pixels"]
    elif "min_pixels" in options:
        max_pixels = max(max_pixels, options["min_pixels"])
    if "min_pixels" in options:
        min_pixels = options["min_pixels"]
    elif min_pixels > max_pixels:  # Enlarging rounds up, so a lower limit equal to `max_pixels` would overshoot it.
        min_pixels = math.ceil(max_pixels / 2)
    if min_pixels > max_pixels:
        raise InputError("`min_pixels` is more than `max_pixels`. Lower the first or raise the second.")
    return {"shortest_edge": min_pixels, "longest_edge": max_pixels}


def _widened(sides: tuple[int, ...]) -> tuple[int, int]:
    """A size near `sides` that is not too thin."""
    short = max(min(sides), math.ceil(min(max(sides), _LONGEST_STRIP) / _MAX_ASPECT))
    first, second = (min(max(side, short), _MAX_ASPECT * short) for side in sides)
    return first, second


def _widen(image: Image.Image) -> Image.Image:
    size = _widened(image.size)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
