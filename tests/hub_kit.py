"""A hub on this machine, with as much of the real one's API as uploads and downloads use."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

TOKEN = "hf_a_token_for_the_mock"


class MissingError(Exception):
    pass


@dataclass
class Repository:
    private: bool = False
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)

    def commit(self, files, branch="main", message=""):
        self.messages.append(message)
        sha = self.refs[branch] = hashlib.sha1(f"{id(self)} {len(self.messages)}".encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def sha(self, revision):
        if (sha := self.refs.get(revision or "main", revision)) not in self.commits:
            raise MissingError("RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.downloads = {}, {}, []

    def put(self, name, files, branch="main"):
        return self.repositories.setdefault(name, Repository()).commit(files, branch)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_owner = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        name = r"([^/]+/[^/]+)"
        routes = {
            r"/api/validate-yaml": lambda: self.send({}),
            r"/api/repos/create": self.create,
            r"/blobs/(\w+)": self.blob,
            rf"/{name}\.git/info/lfs/objects/batch": self.batch,
            rf"/api/models/{name}/preupload/.+": self.preupload,
            rf"/api/models/{name}/commit/(.+)": self.commit,
            rf"/api/models/{name}/branch/(.+)": self.branch,
            rf"/api/models/{name}/tree/([^/]+)/?(.*)": self.tree,
            rf"/api/models/{name}(?:/revision/(.+))?": self.info,
            rf"/{name}/resolve/([^/]+)/(.+)": self.file,
        }
        try:
            for pattern, answer in routes.items():
                if found := re.fullmatch(pattern, urlsplit(self.path).path):
                    if self.command == "POST" and "yaml" not in pattern and not self.is_owner:
                        return self.send({"error": "Invalid credentials"}, 401)
                    return answer(*(part and unquote(part) for part in found.groups()))
            raise MissingError("RepoNotFound")
        except MissingError as error:
            self.send({"error": str(error)}, 404, X_Error_Code=error.args[0], **dict(error.args[1:]))

    do_GET = do_HEAD = do_POST = do_PUT = route

    def repository(self, name):
        found = self.server.repositories.get(name)
        if found is None or (found.private and not self.is_owner):
            raise MissingError("RepoNotFound")
        return found

    def create(self):
        fields = json.loads(self.body)
        name = f"{fields.get('organization') or 'me'}/{fields['name']}"
        if name not in self.server.repositories:
            self.server.put(name, {".gitattributes": b"*.safetensors filter=lfs\n"})
            is_private = fields.get("private") or fields.get("visibility") == "private"
            self.server.repositories[name].private = is_private
        self.send({"url": f"{self.server.url}/{name}"})

    def branch(self, name, branch):
        refs = self.repository(name).refs
        refs.setdefault(branch, refs["main"])
        self.send({})

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.send(
            {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        )

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{entry['oid']}"}}
        self.send({"transfer": "basic", "objects": objects})

    def blob(self, oid):
        self.server.blobs[oid] = self.body
        self.send({})

    def commit(self, name, branch):
        repository = self.repository(name)
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repository.sha(branch)) != repository.sha(branch):
            return self.send({"error": "A commit has happened since"}, 412)
        files = dict(repository.files(branch))
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        sha = repository.commit(files, branch, header["value"]["summary"])
        return self.send({"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha})

    def info(self, name, revision):
        repository = self.repository(name)
        files = [{"rfilename": path} for path in repository.files(revision)]
        self.send(
            {"id": name, "sha": repository.sha(revision), "private": repository.private, "siblings": files}
        )

    def tree(self, name, revision, folder):
        files = {
            path: x for path, x in self.repository(name).files(revision).items() if path.startswith(folder)
        }
        if not files:
            raise MissingError("EntryNotFound")
        self.send(
            [{"type": "file", "path": path, "size": len(x), "oid": _etag(x)} for path, x in files.items()]
        )

    def file(self, name, revision, path):
        repository = self.repository(name)
        sha = repository.sha(revision)
        if (content := repository.files(sha).get(path)) is None:
            raise MissingError("EntryNotFound", ("X_Repo_Commit", sha))
        if self.command == "GET":
            self.server.downloads.append(path)
        self.send(content, ETag=f'"{_etag(content)}"', X_Repo_Commit=sha)


def _etag(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextlib.contextmanager
def serving(cache):
    """Points huggingface_hub at a new hub. A request to any other address fails before it is sent."""
    hub, usual_client, strays = Hub(), _http._GLOBAL_CLIENT_FACTORY, []

    def only_here(request):
        if not str(request.url).startswith(f"{hub.url}/"):
            strays.append(str(request.url))
            raise AssertionError(f"{request.url} is not the mock's")

    def client():
        return type(usual)(event_hooks={"request": [only_here]}, follow_redirects=True, trust_env=False)

    usual = usual_client()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        settings |= {
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setattr("transformers.utils.hub._hf_api", None)  # it has kept its endpoint
        huggingface_hub.set_client_factory(client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(usual_client)
            hub.shutdown()
            hub.server_close()
    assert not strays
