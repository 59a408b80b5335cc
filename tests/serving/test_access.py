import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest

from .common import about, ask, png, serving, text


@contextmanager
def pictures():
    """A host that has an image at every path but `/to/URL`, which redirects. It notes what it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(png() * (999 if self.path == "/large" else 1))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_files_are_read_only_from_an_allowed_folder(minicpm, tmp_path):
    (shown := tmp_path / "shown").mkdir()
    (secret := tmp_path / "shown-not.png").write_bytes(png())
    (shown / "a b.png").write_bytes(png())
    (shown / "link.png").symlink_to(secret)
    with serving(minicpm.folder) as client, pytest.raises(openai.BadRequestError, match="--allow-folder"):
        ask(client, about(str(shown / "a b.png")))
    with serving(minicpm.folder, allow_folder=(shown.resolve(),)) as client:
        allowed = ("a b.png", str(shown / "a b.png"), (shown / "a b.png").as_uri())
        assert {text(client, about(name)) for name in allowed} == {text(client, about(png()))}
        for name in (str(secret), secret.as_uri(), "../shown-not.png", "link.png", "gone.png", "a\0", "."):
            with pytest.raises(openai.BadRequestError, match="--allow-folder"):
                ask(client, about(name))
        with pytest.raises(openai.BadRequestError, match="base64"):
            ask(client, about(str(secret), "audio"))


def test_urls_are_fetched_only_from_an_allowed_host(minicpm):
    with pictures() as (allowed, _), pictures() as (other, asked):
        with serving(minicpm.folder, allow_host=(allowed,), max_request_mb=0.1) as client:
            assert text(client, about(f"http://{allowed}/to//a")) == text(client, about(png()))
            for url in (f"http://{other}/a", f"http://{allowed}@{other}/a", f"http://{allowed}/to/http://{other}/a"):
                with pytest.raises(openai.BadRequestError, match="--allow-host"):
                    ask(client, about(url))
            with pytest.raises(openai.APIStatusError, match="413"):
                ask(client, about(f"http://{allowed}/large"))
        assert asked == []


def test_the_key(minicpm):
    with serving(minicpm.folder, api_key="s3cret") as client:
        assert text(client, "So?")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="s3cre").models.list()
        statuses = [
            httpx.get(client.url + path).status_code for path in ("/health", "/", "/page/settings", "/v1/models")
        ]
        assert statuses == [200, 401, 401, 401]
        assert httpx.get(f"{client.url}/v1/models", auth=("anyone", "s3cret")).status_code == 200


def test_other_sites_sizes_and_paths(minicpm):
    with serving(minicpm.folder, max_request_mb=0.01) as client:

        def refusal(path="/v1/chat/completions", **request):
            response = httpx.post(client.url + path, **request)
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
            return response.status_code

        assert refusal(headers={"Origin": "http://site.test"}) == refusal(headers={"Host": "site.test"}) == 403
        assert refusal(content=b" " * 20_000) == refusal(content=iter([b" " * 5_000] * 4)) == 413
        assert refusal(content=b"{") == refusal(content=b"[" * 5_000) == 400
        assert refusal("/v1/embeddings") == refusal("/docs") == 404
        assert client.engine.counts()["waiting"] == 0


def test_an_allowed_origin_gets_the_api_and_no_other_does(minicpm):
    site = {"Origin": "http://localhost:3000"}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-own"}
    with serving(minicpm.folder, allow_origin=(site["Origin"],), api_key="k") as client:
        key, models = {"Authorization": "Bearer k"}, f"{client.url}/v1/models"
        allowed = [
            httpx.options(f"{client.url}/v1/chat/completions", headers=site | preflight),
            httpx.get(models, headers=site | key),
            httpx.get(models, headers=site),
        ]
        refused = [
            httpx.get(models, headers=key | {"Origin": "http://localhost:3001"}),
            httpx.get(models, headers=site, auth=("", "k")),
            httpx.get(f"{client.url}/health", headers=site),
        ]
    assert [response.status_code for response in allowed + refused] == [200, 200, 401, 403, 403, 403]
    shared_with = [response.headers.get("access-control-allow-origin") for response in allowed + refused]
    assert shared_with == [site["Origin"]] * 3 + [None] * 3
