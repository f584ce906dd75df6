"""A DICOMweb archive that can misbehave, or behave as the cloud archives' manuals say they do."""

import io
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from pydicom import Dataset, dcmread

from dicoms import saved

JSON = "application/dicom+json; charset=utf-8"


def listing(made):
    return Dataset(
        {e.tag: e for e in made if e.VR not in ("OB", "OW") and e.keyword != "ContentSequence"}
    ).to_json_dict()


def element(vr, *values):
    return {"vr": vr, "Value": list(values)}


class Archive(BaseHTTPRequestHandler):
    def do_GET(self):
        url, held = urlsplit(self.path), self.server.held
        uids = url.path.split("/")[3::2]
        within = [
            m
            for m in held
            if [m.StudyInstanceUID, m.SeriesInstanceUID, m.SOPInstanceUID][: len(uids)] == uids
        ]
        if url.path.endswith("/metadata"):
            if not within or (self.server.maker == "aws" and len(uids) == 1):
                return self.reply(b"", JSON, 404)
            return self.reply(
                json.dumps([self.server.lists(listing(m)) for m in within]).encode(), JSON
            )
        if len(uids) == 3:
            return self.reply(
                self.server.gives(within[0]), "application/dicom"
            )  # bare, as some send it
        keyword, tag = (
            ("SeriesInstanceUID", "0020000E") if uids else ("StudyInstanceUID", "0020000D")
        )
        found = [made.get(keyword) for made in within]
        rows = [
            {tag: element("UI", uid), "00201208": element("IS", found.count(uid))}
            for uid in dict.fromkeys(found)
        ]
        start = int(parse_qs(url.query).get("offset", [0])[0])
        page = rows[start : start + 2]  # whatever limit was asked for
        return self.reply(json.dumps(page).encode() if page else b"", JSON, 200 if page else 204)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        parts = body.split(b"\r\n--" + self.headers.get_boundary().encode())
        results = [dcmread(io.BytesIO(p.partition(b"\r\n\r\n")[2])) for p in parts if p != b"--"]
        known, stored, failed = {made.SOPInstanceUID for made in self.server.held}, [], []
        for result in results[: self.server.confirms]:
            entry = {"00081155": element("UI", result.SOPInstanceUID)}
            if result.SOPInstanceUID not in known:
                self.server.held += [] if self.server.statuses else [result]
            if result.SOPInstanceUID not in known or not self.server.maker:
                stored.append(entry)
            elif self.server.maker == "azure":
                failed.append(entry | {"00081197": element("US", 45070)})
            else:
                words = {"00091097": element("LT", "generic::already_exists: already exists")}
                failed.append(entry | {"00081197": element("US", 272)} | words)
        receipt = {"00081199": element("SQ", *stored), "00081198": element("SQ", *failed)}
        self.reply(
            json.dumps(receipt).encode(), JSON, 409 if not stored else 202 if failed else 200
        )

    def reply(self, body, content_type, status=200):
        self.server.calls.append(self.headers["authorization"])
        status = (self.server.statuses.pop(0) if self.server.statuses else None) or status
        if status == "silence":
            return self.rfile.read(1)  # returns when the client gives up
        if status == "drip":
            with suppress(OSError):
                for byte in b"HTTP/1.1 200 OK\r\nX: " + b"x" * 9999:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.01)
            return None
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("location", "/elsewhere")
        if status == 429:
            self.send_header("retry-after", "77")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
        return None

    def log_message(self, *_):
        pass


@contextmanager
def archive(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Archive) as server:
        server.held, server.calls, server.statuses = [], [], []
        server.confirms = server.maker = None
        server.lists, server.gives = lambda row: row, saved
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/dicom-web"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
