"""Uploading, to the stand-in hub."""

import pytest

from polyvlm import InputError

from .common import contents, export, snippet


def test_an_upload_is_private_and_whole(onevision, hub, tmp_path):
    out = export(onevision.folder, tmp_path / "out", push="me/model")
    assert (hub.files, hub.private) == ({"me/model": contents(out)}, {"me/model": True})
    assert 'name = "me/model"' in snippet(out)
    export(onevision.folder, tmp_path / "open", push="open", private=False)
    assert not hub.private["me/open"]


def test_an_earlier_models_files_do_not_stay_to_shadow_the_new_ones(onevision, hub, tmp_path):
    earlier = dict.fromkeys(["model.safetensors.index.json", "adapter_config.json", "chat_template.json"], b"{}")
    hub.add("me/model", earlier | {"notes.txt": b"Mine"}, private=True)
    out = export(onevision.folder, tmp_path / "out", push="model")
    assert hub.files["me/model"] == contents(out) | {"notes.txt": b"Mine"}


def test_nothing_goes_to_a_public_repository_unasked(onevision, hub, tmp_path):
    hub.add("me/model", {}, private=False)
    with pytest.raises(InputError, match=r"is public.*--public"):
        export(onevision.folder, tmp_path / "out", push="me/model")
    assert not hub.files["me/model"]
    out = export(onevision.folder, tmp_path / "out", push="me/model", private=False, overwrite=True)
    assert hub.files["me/model"] == contents(out)


def test_a_refused_token_leaves_the_export(onevision, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OSError, match=r"refused the token.*hf upload me/model") as error:
        export(onevision.folder, tmp_path / "out", push="me/model")
    assert "hf_wrong" not in str(error.value)
    assert not hub.files
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_failed_upload_commits_nothing_and_leaves_the_export(onevision, hub, tmp_path):
    hub.refuses_blobs = True
    with pytest.raises(OSError, match=r"upload to me/model failed.*complete in"):
        export(onevision.folder, tmp_path / "out", push="me/model")
    assert hub.files == {"me/model": {}}
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_bad_name_is_refused_before_any_work(onevision, tmp_path):
    with pytest.raises(InputError, match="USER/NAME"):
        export(onevision.folder, tmp_path / "out", push="a/b/c")
    assert not any(tmp_path.iterdir())
