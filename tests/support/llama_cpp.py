"""llama.cpp's real server, with a model that is made here and has one rule: reply "ok".

The model predicts each byte from the one before it. When the server requires a tool call, it takes the shortest way
through the grammar, so the server's own template, grammar and parser make real tool calls.
"""

import contextlib
import subprocess
import urllib.request

from .redis_server import free_port
from .world import program, wait_for

CONTEXT_TOKENS = 4096
TEMPLATE = """\
{%- if tools %}<system>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</system>{% endif %}
{%- for message in messages %}<{{ message.role }}>
{% if message.content %}{{ message.content }}{% endif %}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<assistant>
{% endif %}"""
_SPECIAL = ["<unk>", "<s>", "</s>", "<tool_call>"]
_END, _CALL, _WIDTH = 2, 3, 288


def _token(character):
    return len(_SPECIAL) + ord(character)


def _write_model(path):
    import gguf
    import numpy as np

    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(9)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, kinds.USER_DEFINED, *[kinds.BYTE] * 256])
    writer.add_chat_template(TEMPLATE)

    # A row is the next token, and a column the one before. The layer between them adds nothing.
    follows = np.zeros((len(tokens), _WIDTH), np.float32)
    for rank, token in enumerate([*map(_token, '<{:}"'), _END], 1):
        follows[token] = 2 * rank
    follows[_token("o"), _token("\n")] = follows[_token("k"), _token("o")] = 20
    follows[_CALL, _token("k")] = 11
    tensors = {"token_embd": np.eye(len(tokens), _WIDTH), "output": follows}
    tensors |= {name: np.ones(_WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    tensors |= {f"blk.0.attn_{name}": np.zeros((_WIDTH, _WIDTH)) for name in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{name}": np.zeros((32, _WIDTH)) for name in ("gate", "up")}
    tensors["blk.0.ffn_down"] = np.zeros((_WIDTH, 32))
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_ready(origin):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{origin}/health"):
        return True


@contextlib.contextmanager
def llama_server(folder):
    """Yields the base URL."""
    server, port = program("llama-server"), free_port()
    _write_model(folder / "model.gguf")
    options = ["--host", "127.0.0.1", "--port", port, "--ctx-size", CONTEXT_TOKENS, "--parallel", 1, "--threads", 1]
    command = [server, "--model", folder / "model.gguf", "--jinja", "--offline", *options]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: _is_ready(f"http://127.0.0.1:{port}"))
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
