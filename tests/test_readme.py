"""The README's first example, and the links between the pages."""

import re

import pytest
import torch

import polyvlm

from .helpers import ROOT, encode, pil_image, user

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.slow
def test_the_first_example_trains_an_adapter_in_4_bits(minicpm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pil_image(40, 30).save("a.png")
    (tmp_path / "train.csv").write_text("image,question,answer\na.png,What?,A cat.\n")
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    exec(code.replace("openbmb/MiniCPM-V-4_5", minicpm.folder.as_posix()), {})
    inputs = encode(minicpm.processor, [user("What?")])
    tuned, base = (polyvlm.load(source)[0](**inputs).logits for source in ("tuned/checkpoint-3", minicpm.folder))
    assert not torch.equal(tuned, base)


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
