"""Uploading, to the stand-in hub."""

import shlex

import pytest

from polyvlm import InputError
from polyvlm.cli.main import main

from .common import contents, export, snippet
from .hub import TOKEN


def test_an_upload_is_private_and_whole(onevision, hub, tmp_path):
    out = export(onevision.folder, tmp_path / "out", push="me/model")
    assert (hub.files, hub.private) == ({"me/model": contents(out)}, {"me/model": True})
    assert 'name = "me/model"' in snippet(out)
    export(onevision.folder, tmp_path / "open", push="open", private=False)
    assert not hub.private["me/open"]


def test_an_earlier_models_files_do_not_stay_to_shadow_the_new_ones(onevision, hub, tmp_path):
    earlier = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "adapter_config.json", "task.json"]
    earlier += ["chat_template.json", "polyvlm_modeling_base.py"]
    others = ["notes.txt", "models/v1/model.safetensors", "adapter_v1/adapter_config.json", "tokenizer_notes.md"]
    others = dict.fromkeys([*others, "model-v1.safetensors", "polyvlm_demo.py", "adapter_scores.csv"], b"Mine")
    hub.add("me/model", dict.fromkeys(earlier, b"{}") | others, private=True)
    out = export(onevision.folder, tmp_path / "out", push="model")
    assert hub.files["me/model"] == contents(out) | others


def test_only_the_exports_own_files_are_uploaded(onevision, hub, tmp_path):
    out = export(onevision.folder, tmp_path / "out", "base")
    written = contents(out)
    (out / "customers.csv").write_text("Mine")
    export(out, None, push="me/model")
    assert hub.files["me/model"] == written
    (out / "task.json").write_text("{}")
    with pytest.raises(InputError, match=r"task\.json was added"):
        export(out, None, push="me/model")
    with pytest.raises(InputError, match="not the folder of an export"):
        export(onevision.folder, None, push="me/model")
    with pytest.raises(InputError, match="as OUT"):
        export(out, None, push="me/model", dtype="bfloat16")


@pytest.mark.slow
def test_a_card_is_replaced_unless_it_was_edited(onevision, hub, tmp_path):
    def card():
        return hub.files["me/model"]["README.md"]

    export(onevision.folder, tmp_path / "first", push="me/model")
    out = export(onevision.folder, tmp_path / "out", "base", push="me/model")
    assert hub.files["me/model"] == contents(out)
    for text in (b"Edited here", b"Edited here again"):
        (out / "README.md").write_bytes(text)
        export(out, None, push="me/model")
        assert card() == text
    with pytest.warns(UserWarning, match="keeps its own README.md"):
        export(tmp_path / "first", None, push="me/model")
    assert card() == b"Edited here again"

    hub.files["me/model"]["README.md"] = b"Edited on the hub"
    with pytest.warns(UserWarning, match="keeps its own README.md"):
        export(out, None, push="me/model")
    assert hub.files["me/model"] == contents(out) | {"README.md": b"Edited on the hub"}


def test_a_card_and_a_licence_that_no_export_wrote_are_kept(onevision, hub, tmp_path):
    hub.add("me/model", theirs := {"README.md": b"Mine", "LICENSE": b"My terms"}, private=True)
    with pytest.warns(UserWarning, match="keeps its own README.md"):
        out = export(onevision.folder, tmp_path / "out", "base", push="me/model")
    assert hub.files["me/model"] == contents(out) | theirs


@pytest.mark.slow
def test_the_command_that_retries_an_upload_is_as_careful_as_the_first(onevision, hub, tmp_path, monkeypatch):
    hub.add("me/model", earlier := {"adapter_config.json": b"{}", "notes": b"Mine"}, private=False)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OSError, match="to try again") as failure:
        export(onevision.folder, tmp_path / "my model", "base", push="me/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    _, *arguments = shlex.split(str(failure.value).split("`")[-2])
    assert main(arguments) == 1
    assert hub.files["me/model"] == earlier
    hub.private["me/model"] = True
    assert main(arguments) == 0
    assert hub.files["me/model"] == contents(tmp_path / "my model") | {"notes": b"Mine"}


def test_nothing_goes_to_a_public_repository_unasked(onevision, hub, tmp_path):
    hub.add("me/model", {}, private=False)
    with pytest.raises(InputError, match=r"is public.*--public"):
        export(onevision.folder, tmp_path / "out", push="me/model")
    assert not hub.files["me/model"]
    out = export(onevision.folder, tmp_path / "out", push="me/model", private=False, overwrite=True)
    assert hub.files["me/model"] == contents(out)


def test_a_refused_token_leaves_the_export(onevision, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OSError, match=r"refused the token.*--push me/model") as error:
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
