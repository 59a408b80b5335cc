"""Every way to name a file gives the same result, and its content alone decides the format."""

import base64
import io
import os
import traceback
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from polyvlm import InputError, limits, load_audio, load_image, load_video
from polyvlm.processors.media.download import hide_credentials
from polyvlm.processors.media.kind import find_modality

from ...helpers import pil_image, user
from .files import audio_file, numbered_video, saved, video_with_audio


class Stream:
    """A file that cannot seek."""

    def __init__(self, content):
        self.read = io.BytesIO(content).read


@pytest.fixture
def forms_of(server):
    """Each form of a file, under a name that needs escaping and has a misleading extension."""

    def forms(original):
        path = original.rename(original.with_name("é 1.txt"))
        content = path.read_bytes()
        text = base64.b64encode(content).decode()
        urls = [path.as_uri(), f"file://{path}", f"file://localhost{path}", f"{server.url}/{path.name}"]
        texts = [text, base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")]
        texts += [f"data:text/plain;base64,{text}", f"data:;base64,{text.replace('=', '%3D')}"]
        files = [io.BytesIO(content), stack.enter_context(path.open("rb")), Stream(content)]
        return [path, str(path), *urls, *texts, content, memoryview(content), *files, {"bytes": content, "path": None}]

    with ExitStack() as stack:
        yield forms


def test_every_source_gives_the_same_image(tmp_path, forms_of):
    original = pil_image(30, 20)
    original.save(tmp_path / "a.png")
    array = np.array(original)
    arrays = [array, array / 255, array.astype(np.int64), array.astype(np.uint16) * 257, array.transpose(2, 0, 1)]
    for source in [*forms_of(tmp_path / "a.png"), original, *arrays, *map(torch.tensor, arrays)]:
        assert np.array_equal(load_image(source), array)


def test_every_source_gives_the_same_video(tmp_path, forms_of):
    clip = load_video(numbered_video(tmp_path / "a.mp4", range(6)))
    assert clip.frames.shape == (6, 32, 96, 3)
    arrays = [clip.frames, list(clip.frames), torch.tensor(clip.frames).permute(0, 3, 1, 2) / 255]
    for source in [*forms_of(tmp_path / "a.mp4"), *arrays]:
        assert np.array_equal(load_video(source).frames, clip.frames)


def test_every_source_gives_the_same_audio(tmp_path, forms_of):
    samples = load_audio(audio_file(tmp_path / "a.m4a", "aac", seconds=0.5))
    for source in forms_of(tmp_path / "a.m4a"):
        assert np.array_equal(load_audio(source), samples)


def test_an_open_file_stays_open_and_can_be_read_again(tmp_path):
    with numbered_video(tmp_path / "a.mp4", range(3)).open("rb") as file:
        assert np.array_equal(load_video(file).frames, load_video(file).frames)
        assert not file.closed


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="pipes have no paths here")
def test_the_path_of_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb") as pipe:
        pipe.write(saved(pil_image(9, 7), "PNG"))
        pipe.close()
        assert load_image(f"/dev/fd/{reading}").size == (9, 7)


def test_a_video_and_its_audio_are_fetched_once(checkpoints, tmp_path, server):
    path = video_with_audio(tmp_path / "a.mov")
    for source in (f"{server.url}/a.mov", Stream(path.read_bytes())):
        part = {"type": "video", "video": source, "use_audio_in_video": True}
        assert checkpoints("qwen2.5-omni").inputs([user(part)]).audio_num_frames.tolist() == [200]
    assert server.requests == ["/a.mov"]


def test_the_content_tells_the_medium(tmp_path):
    moving = saved(pil_image(9, 9), "GIF", save_all=True, append_images=[pil_image(9, 9, 1)])
    files = [saved(pil_image(9, 9), "GIF"), moving, numbered_video(tmp_path / "a.mpg", range(9), codec="mpeg2video")]
    files.append(audio_file(tmp_path / "a.m4a", "aac"))
    assert [find_modality(file, ["image", "video"]) for file in files] == ["image", "video", "video", "audio"]
    assert find_modality(moving, ["image"]) == "image"


@pytest.mark.parametrize("load", [load_image, load_video, load_audio])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gone.png", "'gone.png': there is no such file"),
        ("/data/pictures/00000000000000000001", "there is no such file"),
        ("a\0b", "there is no such file"),
        ("s3://bucket/a.png", "s3:// addresses are not read"),
        ("?" * 5000, "neither a path nor valid base64"),
        ({"path": "gone.png"}, "'gone.png'"),
        (Path(__file__).parent, "cannot be opened"),
        (Path(__file__), r"test_sources\.py.*it is a text file"),
        (b"", "empty"),
        (3, "cannot be read"),
        (io.StringIO("text"), "mode 'rb'"),
        ("data:image/png;base64,?", "valid base64"),
    ],
    ids=lambda value: value[:20].replace("\0", "") if isinstance(value, str) else type(value).__name__,
)
def test_bad_sources(load, source, cause):
    with pytest.raises(InputError, match=cause):
        load(source)


def test_a_playlist_opens_no_other_file(tmp_path, server):
    numbered_video(tmp_path / "a.ts", range(9))
    for target in (tmp_path / "a.ts", f"{server.url}/a.ts"):
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        with pytest.raises(InputError):
            load_video(playlist.encode())
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.png", "404"),
        ("stall", "timed out after 0.2 s"),
        ("trickle", "timed out after 0.2 s"),
        ("short", "broke off after 1 of 100 bytes"),
        ("huge", "the download has 1,099,511,627,776 bytes"),
        ("endless", "the limit is 100,000"),
    ],
)
def test_downloads_that_fail(server, name, cause):
    limits.file_bytes = 100_000
    if "timed out" in cause:
        limits.download_timeout = 0.2
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load_image(f"{server.url}/{name}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:secret@example.com/a.png", "https://example.com/a.png"),
        ("https://secret@example.com:8080/a@2x.png", "https://example.com:8080/a@2x.png"),
        ("https://me:se/cret@example.com/a.png", "https://example.com/a.png"),
        ("https://example.com/my scan.pdf?X-Amz-Signature=secret&a=b@c", "https://example.com/my scan.pdf?..."),
        ("'s3://key:secret@bucket/a#secret': it failed. Why?", "'s3://bucket/a?...': it failed. Why?"),
        ("http://[::1]:8000/a@b.png", "http://[::1]:8000/a@b.png"),
        ("scans/what?.png", "scans/what?.png"),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert hide_credentials(text) == shown


@pytest.mark.parametrize("load", [load_image, load_video, load_audio, find_modality])
def test_no_error_holds_credentials(server, load):
    secret = "hunter" + "2"
    host = server.url.removeprefix("http://")
    for url in (f"http://me:{secret}@{host}/a", f"{server.url}/a?key={secret}", f"http://me:{secret}/x@{host}/a"):
        with pytest.raises(InputError, match=f"{host}/a") as refusal:
            load(url)
        assert secret not in "".join(traceback.format_exception(refusal.value))


def test_a_password_in_a_url_is_sent_as_a_browser_sends_it(tmp_path, server):
    pil_image(9, 7).save(tmp_path / "a.png")
    assert load_image(server.url.replace("//", "//me:p%40ss@") + "/a.png").size == (9, 7)
    assert server.login == "Basic " + base64.b64encode(b"me:p@ss").decode()
