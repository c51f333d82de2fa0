"""Makes the files in which the verify command gets the agent's reply."""

import re

from ...configs.taskset import VerifyConfig
from ...schemas.thinking import without_thinking

# Models also open a block at the end of a sentence, or after a list's bullet.
_BACKTICKS = re.compile(r"(?P<before>(?:(?!```).)*+)(?P<fence>`{3,}+)(?P<language>[^`]*+)")
_TILDES = re.compile(r"(?P<before> *+)(?P<fence>~{3,}+)(?P<language>.*)")


def reply_files(config: VerifyConfig, reply: str) -> dict[str, str]:
    files = {config.reply_file: without_thinking(reply)} if config.reply_file else {}
    return files | ({config.code_file: last_code_block(without_thinking(reply))} if config.code_file else {})


def last_code_block(text: str) -> str:
    """Return the content of the last fenced block that is not empty, or all the text if it has none."""
    last, block, fence, indent = None, [], "", 0
    # A row of tildes may also underline a heading, so it is a fence only where there is no other kind.
    opening_line = _BACKTICKS if "```" in text else _TILDES
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        bare = line.strip()
        if not fence:
            opening = opening_line.fullmatch(line.rstrip())
            if opening and (not opening["before"].strip() or " " not in opening["language"].strip()):
                block, fence, indent = [], opening["fence"], _spaces(line)
        # A fence that is indented further is part of the code, as in a docstring.
        elif bare.startswith(fence) and not bare.strip(fence[0]) and _spaces(line) < indent + 4:
            last, fence = _text_of(block) or last, ""
        else:
            block.append(line[min(indent, _spaces(line)) :])
    if fence and (unclosed := _text_of(block)):
        # The reply was cut off, or the closing fence is on the last line of the code.
        ended = re.search(f"{fence}[ \\t]*\\r?$", unclosed, re.MULTILINE)
        return unclosed[: ended.start()] + "\n" if ended else unclosed
    return last or text


def _spaces(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _text_of(block: list[str]) -> str:
    return text if (text := "".join(block)).strip() else ""
