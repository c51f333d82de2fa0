import base64
import struct
import zlib


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


_HEADER = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0)
_PIXELS = zlib.compress((b"\0" + b"\xff\0\0" * 32) * 32)
RED_PNG = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", _HEADER) + _chunk(b"IDAT", _PIXELS) + _chunk(b"IEND", b"")
RED_URL = f"data:image/png;base64,{base64.b64encode(RED_PNG).decode()}"


def pictures_in(trace):
    contents = [node.message.content for node in trace.nodes if isinstance(node.message.content, list)]
    return [part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"]
