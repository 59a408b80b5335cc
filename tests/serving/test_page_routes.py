"""What the page asks of the server. `test_page.py` has the page itself, which needs a browser."""

import io

import httpx
import openai
import pytest
from PIL import ExifTags, Image

import polyvlm

from .common import about, ask, png, serving


def test_the_pages_routes(minicpm, monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(photo := io.BytesIO(), "JPEG", exif=exif)
    with serving(minicpm.folder) as client, httpx.Client(base_url=client.url) as http:
        assert http.get("/").headers["Content-Security-Policy"].startswith("default-src 'self';")
        assert http.get("/page/static/page.js").headers["Content-Type"].startswith("text/javascript")
        assert http.get("/page/static/page.py").status_code == 404

        inspection = http.post("/page/inspect", content=photo.getvalue()).json()
        assert (inspection["kind"], [polyvlm.load_image(page).size for page in inspection["pages"]]) == (
            "image",
            [(30, 40)],
        )
        assert http.post("/page/inspect", content=b"").json()["error"]["message"].startswith("the file is empty.")

        monkeypatch.setenv("POLYVLM_LIMIT_PIXELS", "100")
        assert http.post("/page/inspect", content=png()).json()["error"]["code"] == "pixels"
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, about(png()))
        assert refusal.value.code == "pixels"
        assert client.engine.counts()["waiting"] == 0
