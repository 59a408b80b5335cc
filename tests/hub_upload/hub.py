"""A stand-in for the hub on loopback: the requests that huggingface_hub makes to create, upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "StandIn0" * 4
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs = {}, {}, {}
        self.refuses_blobs = False

    def add(self, repo, files, private=False):
        self.files[repo], self.private[repo] = dict(files), private

    def commit_of(self, repo):
        return hashlib.sha1(repr((repo, sorted(self.files[repo].items()))).encode()).hexdigest()


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        for pattern, action in ROUTES.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                if "repo" in match.groupdict() and match["repo"] not in self.server.files:
                    break
                return action(self, **match.groupdict())
        return self.answer({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked['organization'] or 'me'}/{asked['name']}"
        exists = repo in self.server.files
        if not exists:
            self.server.add(repo, {}, private=asked.get("private") or asked.get("visibility") == "private")
        self.answer({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def info(self, repo):
        hub = self.server
        siblings = [{"rfilename": name} for name in hub.files[repo]]
        self.answer({"id": repo, "sha": hub.commit_of(repo), "private": hub.private[repo], "siblings": siblings})

    def tree(self, repo, folder):
        files = {name: body for name, body in self.server.files[repo].items() if name.startswith(folder.strip("/"))}
        self.answer(
            [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in files.items()
            ]
        )

    def download(self, repo, name):
        commit, body = self.server.commit_of(repo), self.server.files[repo].get(name)
        if body is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.answer(body, ETag=hashlib.sha1(body).hexdigest(), X_Repo_Commit=commit)

    def preupload(self, repo):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        self.answer({"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        links = [{"actions": {"upload": {"href": f"{self.server.url}/blobs/{own['oid']}"}}} for own in objects]
        self.answer({"objects": [own | link for own, link in zip(objects, links, strict=True)]})

    def store(self, oid):
        if self.server.refuses_blobs:
            return self.answer({"error": "The storage is full"}, 413)
        self.server.blobs[oid] = self.body
        return self.answer({})

    def commit(self, repo):
        hub = self.server
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del hub.files[repo][value["path"]]
            elif kind != "header":
                body = hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                hub.files[repo][value["path"]] = body
        self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{hub.commit_of(repo)}", "commitOid": hub.commit_of(repo)})


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: handler.answer({}),
    "/api/whoami-v2": lambda handler: handler.answer({"name": "me"}),
    rf"/api/(?:models|datasets)/{REPO}(?:/revision/\w+)?": Handler.info,
    rf"/api/(?:models|datasets)/{REPO}/tree/\w+(?P<folder>.*)": Handler.tree,
    rf"/api/models/{REPO}/preupload/main": Handler.preupload,
    rf"/api/models/{REPO}/commit/main": Handler.commit,
    rf"/{REPO}\.git/info/lfs/objects/batch": Handler.batch,
    r"/blobs/(?P<oid>\w+)": Handler.store,
    rf"(?:/datasets)?/{REPO}/resolve/\w+/(?P<name>.+)": Handler.download,
}
