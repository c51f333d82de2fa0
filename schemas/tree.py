"""A folder in the form that travels with a run."""

import base64
import zlib

Tree = dict[str, tuple[int, str]]
"""A packed folder. It maps each path to its file mode and its content, which is compressed and then base64-encoded."""


def unpack(tree: Tree) -> dict[str, tuple[int, bytes]]:
    """Return the mode and the decoded content of each path."""
    return {
        name: (mode, zlib.decompress(base64.b64decode(text)) if text else b"") for name, (mode, text) in tree.items()
    }
