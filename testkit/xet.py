"""The storage service behind the stand-in Hub, which the real `hf_xet` client talks to.

A client cuts files into chunks and uploads those in bundles (xorbs). It then uploads a shard, which says which chunks
make which file. To download, it asks for a file's reconstruction and fetches the chunks that this names.

Only uncompressed chunks are understood. Hashes are taken on trust, and the routes of version 2 answer 404, on which
the client uses those of version 1.
"""

import hashlib
import io
import re
import struct

CLIENT_SETTINGS = {
    "HF_XET_XORB_COMPRESSION_POLICY": "none",
    "HF_XET_TELEMETRY_ENABLED": "0",
    # With its own patience used up at once, every fault reaches EvoScene.
    "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0",
    "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
}
CHUNK = 64 << 10
_RECORD = struct.Struct("<32s4I")  # Every entry of a shard has this size.
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30
_NOT_FOUND = {"error": "not found"}, 404


class Storage:
    def __init__(self, url):
        self.url = url
        self.xorbs = {}  # The chunks of each.
        self.uploaded = {}  # The bytes of each file, by its Xet hash.
        self.uploads = 0  # Of files, with repeats.
        self.offered = {}  # The name and the bytes, by the hash that the Hub gave out for them.
        self.downloads = []

    def offer(self, name, data):
        file_id = hashlib.sha256(name.encode() + data).hexdigest()
        self.offered[file_id] = name, data
        return file_id

    def answer(self, path, body, byte_range):
        """The body and the status."""
        route, _, last = path.rpartition("/")
        if route == "/v1/xorbs/default":
            self.xorbs[last] = list(_unpacked(body))
            return {"was_inserted": True}, 200
        if path == "/v1/shards":
            self._register(io.BytesIO(body))
            return {"result": 1}, 200
        if route == "/v1/reconstructions":
            return self._reconstruction(last, byte_range)
        if route == "/chunks":
            start, stop = _span(byte_range)
            return _packed(self.offered[last][1])[start:stop], 206
        return _NOT_FOUND

    def _register(self, shard):
        def record():
            digest, *numbers = _RECORD.unpack(shard.read(_RECORD.size))
            return struct.pack(">4Q", *struct.unpack("<4Q", digest)).hex(), *numbers

        record()  # The shard's own header.
        while (header := record())[0] != "f" * 64:
            file_id, flags, count, *_ = header
            terms = [record() for _ in range(count)]
            for _ in range(count * bool(flags & _HAS_VERIFICATION) + bool(flags & _HAS_SHA256)):
                record()
            chunks = (chunk for xorb, _, _, first, stop in terms for chunk in self.xorbs[xorb][first:stop])
            self.uploaded[file_id] = b"".join(chunks)
            self.uploads += 1

    def _reconstruction(self, file_id, byte_range):
        name, data = self.offered[file_id]
        start, _ = _span(byte_range)
        if start >= len(data):
            return {"error": "past the end"}, 416
        if start == 0:
            self.downloads.append(name)
        chunks = {"start": 0, "end": -(-len(data) // CHUNK)}
        place = {"start": 0, "end": len(_packed(data)) - 1}
        return {
            "offset_into_first_range": start,
            "terms": [{"hash": file_id, "unpacked_length": len(data), "range": chunks}],
            "fetch_info": {file_id: [{"range": chunks, "url": f"{self.url}/chunks/{file_id}", "url_range": place}]},
        }, 200


def _span(byte_range):
    match = re.fullmatch(r"bytes=(\d+)-(\d+)", byte_range or "")
    return (int(match[1]), int(match[2]) + 1) if match else (0, None)


def _packed(data):
    """A chunk's header is two words: its stored and its true size, each above a byte for the version or the codec."""
    chunks = (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
    return b"".join(struct.pack("<2I", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)


def _unpacked(xorb):
    stream = io.BytesIO(xorb)
    while (header := stream.read(8)) and not header.startswith(b"XETBLOB"):  # That begins a footer.
        stored, true = struct.unpack("<2I", header)
        assert stored == true, "a compressed chunk"
        yield stream.read(stored >> 8)
