"""Object stores with habits, each on loopback and within the test's own process."""

import contextlib
import email
import json
import logging
import threading
import time

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

#: Keeps gcsfs from looking for a metadata server, and from opening gRPC channels to Google.
GCS_ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_PROXY": "127.0.0.1",
}


@contextlib.contextmanager
def serving(application):
    """Yields the URL at which a WSGI application answers."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()


class OddS3:
    """moto, with the habits of other stores.

    Attributes:
        habits: Any of "no conditional PUT", "no deletes" and "slow completion".
        bytes_read: Of objects' contents, so far.
        parts_overlap: Set once two parts of an upload have been on their way together.
    """

    def __init__(self, *habits):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.habits, self.bytes_read = habits, 0
        self.parts_overlap, self._a_part_is_open = threading.Event(), threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start):
        request = Request(environ)
        is_conditional = request.method == "PUT" and "If-None-Match" in request.headers
        if "no conditional PUT" in self.habits and is_conditional:
            return _s3_error(request, 501, "NotImplemented")(environ, start)
        if "no deletes" in self.habits and request.method == "DELETE":
            return _s3_error(request, 403, "AccessDenied")(environ, start)
        if (
            "slow completion" in self.habits
            and request.method == "POST"
            and "uploadId" in request.args
        ):
            time.sleep(7)
        if "partNumber" in request.args:
            self._wait_for_another_part()
        response = Response.from_app(self._moto, environ, buffered=True)
        if request.method == "GET" and "list-type" not in request.args:
            self.bytes_read += len(response.data)
        return response(environ, start)

    def _wait_for_another_part(self):
        if self._a_part_is_open.acquire(blocking=False):
            self.parts_overlap.wait(20)
            self._a_part_is_open.release()
        else:
            self.parts_overlap.set()


def _s3_error(request, status, code):
    request.get_data()
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


class GCS:
    """As much of Google Cloud Storage's JSON API as gcsfs uses, with the one bucket "bucket".

    Attributes:
        keeps_folders: Whether a folder outlasts its objects, as in a hierarchical namespace.
        refuses: Whether every request gets a 403.
    """

    def __init__(self, keeps_folders):
        self.keeps_folders, self.refuses = keeps_folders, False
        self.objects, self._ever_stored, self._uploads = {}, set(), []

    def __call__(self, environ, start):
        request = Request(environ)
        request.get_data()
        answer = self._answer(request)
        if isinstance(answer, int):
            answer = Response(json.dumps({"error": {"code": answer, "message": "no"}}), answer)
        elif isinstance(answer, dict):
            answer = Response(json.dumps(answer), content_type="application/json")
        return answer(environ, start)

    def _answer(self, request):
        if self.refuses:
            return 403
        if request.path.startswith("/uploads/"):
            return self._append(request, *self._uploads[int(request.path.rpartition("/")[2])])
        _, is_ours, rest = request.path.partition("/b/bucket/o")
        if not is_ours:
            return 404
        if request.args.get("uploadType") == "resumable":
            self._uploads.append((request.args.get("name") or request.json["name"], bytearray()))
            return Response(
                headers={"Location": f"{request.host_url}uploads/{len(self._uploads) - 1}"}
            )
        if request.args.get("uploadType") == "multipart":
            return self._store_in_one_go(request)
        return self._about_one(request, rest[1:]) if rest[1:] else self._list(request.args)

    def _append(self, request, name, data):
        data += request.data
        if request.headers["Content-Range"].endswith("/*"):
            return Response(status=308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        return self._store(name, data)

    def _store_in_one_go(self, request):
        header = f"Content-Type: {request.content_type}\n\n".encode()
        metadata, content = email.message_from_bytes(header + request.data).get_payload()
        name = json.loads(metadata.get_payload())["name"]
        if request.args.get("ifGenerationMatch") == "0" and name in self.objects:
            return 412
        return self._store(name, content.get_payload(decode=True))

    def _store(self, name, data):
        self.objects[name] = bytes(data)
        self._ever_stored.add(name)
        return self._describe(name)

    def _describe(self, name):
        size = str(len(self.objects[name]))
        return {"bucket": "bucket", "name": name, "size": size, "generation": "1"}

    def _about_one(self, request, name):
        if name not in self.objects:
            return 404
        if request.method == "DELETE":
            del self.objects[name]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return self._describe(name)
        start, stop = request.range.ranges[0] if request.range else (0, None)
        return Response(self.objects[name][start:stop])

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self._ever_stored if self.keeps_folders else self.objects):
            folder, is_deeper, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and is_deeper and query.get("delimiter"):
                folders.add(f"{prefix}{folder}/")
            elif name.startswith(prefix) and name in self.objects:
                items.append(self._describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}
