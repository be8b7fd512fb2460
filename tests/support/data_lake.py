"""A stand-in for Azure Data Lake Storage Gen2: the REST calls that MLflow's repository makes through the SDK."""

import json
from urllib.parse import parse_qsl, unquote, urlsplit

_STAMP = "Mon, 01 Jan 2024 00:00:00 GMT"


class DataLake:
    """A rule for `fault_proxy` that answers every request itself, for one account with one file system."""

    def __init__(self, file_system):
        self.file_system, self.files, self.appended = file_system, {}, {}

    def __call__(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        file_system, _, path = unquote(url.path).removeprefix("/account/").partition("/")
        if file_system != self.file_system:
            return _not_found("FilesystemNotFound")
        if query.get("resource") == "filesystem":
            return self._list(query.get("directory", "").strip("/") + "/")
        if query.get("resource") == "file":
            self.files[path], self.appended[path] = b"", {}
            return 201
        if path not in self.files:
            return _not_found("PathNotFound")
        if query.get("action") == "append":
            self.appended[path][int(query["position"])] = request.body
            return 202
        if query.get("action") == "flush":
            self.files[path] = b"".join(part for _, part in sorted(self.appended[path].items()))
            return 200
        return self._read(self.files[path], request.headers.get("x-ms-range"))

    def _list(self, prefix):
        entries = {}
        for path, data in list(self.files.items()):
            if path.startswith(prefix):
                child, is_folder, _ = path.removeprefix(prefix).partition("/")
                facts = {"isDirectory": "true"} if is_folder else {"contentLength": str(len(data))}
                entries[child] = {"name": prefix + child, "lastModified": _STAMP, **facts}
        if not entries:  # folders are real here, and only a write makes one
            return _not_found("PathNotFound")
        return _json(200, {"paths": list(entries.values())})

    def _read(self, data, span):
        headers = [("x-ms-blob-type", "BlockBlob"), ("ETag", '"1"')]
        if not span:
            return 200, headers, data
        start, end = map(int, span.removeprefix("bytes=").split("-"))
        if not (part := data[start : end + 1]):
            return 416
        return 206, [*headers, ("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")], part


def _json(status, body, *headers):
    return status, [("Content-Type", "application/json"), *headers], json.dumps(body).encode()


def _not_found(code):
    return _json(404, {"error": {"code": code, "message": "It does not exist."}}, ("x-ms-error-code", code))
