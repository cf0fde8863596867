"""A small Hub on this machine, for the real `huggingface_hub` to talk to."""

import contextlib
import hashlib
import json
import re
import threading

from werkzeug import Request, Response
from werkzeug.serving import make_server

REPOSITORY = "lab/model"


def _json(value):
    return Response(json.dumps(value), mimetype="application/json")


def _missing(code):
    return Response(status=404, headers={"X-Error-Code": code})


class Hub:
    """`branches` has each branch's files by path. `fault` may give a response for a request."""

    def __init__(self):
        self.branches, self.requests, self.url = {"main": {}}, [], ""
        self.fault = lambda request: None

    def commit_of(self, branch):
        return hashlib.sha1(repr((branch, self.branches[branch])).encode()).hexdigest()

    def _answer(self, request):
        self.requests.append((request.method, request.path))
        api = re.fullmatch(rf"/api/models/{REPOSITORY}(?:/([\w-]+)/?([^/]*)/?(.*))?", request.path)
        match = api or re.fullmatch(rf"/{REPOSITORY}/(resolve)/([^/]+)/(.*)", request.path)
        if not match:
            return _missing("RepoNotFound")
        kind, revision, path = match[1], match[2] or "main", match[3]
        branch = next(
            (one for one in self.branches if revision in (one, self.commit_of(one))), None
        )
        if branch is None:
            return _missing("RevisionNotFound")
        if kind == "refs":
            refs = [
                {"name": one, "ref": f"refs/heads/{one}", "targetCommit": self.commit_of(one)}
                for one in self.branches
            ]
            return _json({"branches": refs, "tags": [], "converts": []})
        files, commit = self.branches[branch], self.commit_of(branch)
        entries = self._entries(files)
        if kind == "tree":
            is_deep = request.args.get("recursive", "").lower() == "true"
            below = [one for one in entries if one.startswith(path + "/" * bool(path))]
            if path and not below:
                return _missing("EntryNotFound")
            return _json([entries[k] for k in below if is_deep or k.rpartition("/")[0] == path])
        if kind == "paths-info":
            return _json([entries[one] for one in request.form.getlist("paths") if one in entries])
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return _json({"id": REPOSITORY, "sha": commit, "siblings": siblings})
        if path not in files:
            return _missing("EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entries[path]["oid"]}"'}
        response = Response(files[path], headers=headers)
        return response.make_conditional(request, True, len(files[path]))

    def _entries(self, files):
        entries = {}
        for path, data in files.items():
            oid = hashlib.sha1(data).hexdigest()
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": oid}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": oid}
        return entries


@contextlib.contextmanager
def serving():
    hub = Hub()
    application = Request.application(lambda one: hub.fault(one) or hub._answer(one))
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    hub.url = f"http://127.0.0.1:{server.port}"
    try:
        yield hub
    finally:
        server.shutdown()
        server.server_close()
