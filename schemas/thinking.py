"""Removes the thinking that a model's server left in the text of a reply."""

import re

_NAME = r"(?:(?:(?!end_)[a-z]{1,12}[:_])?think(?:ing)?|thoughts?|reasoning)"
# A group's name is the kind of mark and its family. Only a mark of the same family closes a block.
_MARK = re.compile(
    rf"""
    (?=[<\[◁]) (?<!`) (?:
      (?P<open_reasoning> <reasoning> ) | (?P<close_reasoning> </reasoning> )
    | (?P<open_think> <\|?{_NAME}\|?> | ◁think▷ | (?-i:\[THINK\]) | <\|(?:begin_of_thought|start_thinking)\|> )
    | (?P<close_think> <\|?/{_NAME}\|?> | ◁/think▷ | (?-i:\[/THINK\]) | <\|(?:end_of_thought|end_thinking)\|> )
    | (?P<open_channel> (?:<\|start\|>assistant)? <\|channel\|>analysis<\|message\|> | <\|channel>thought )
    | (?P<close_channel> (?:<\|start\|>assistant)? <\|channel\|>final<\|message\|> | <channel\|> )
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Marks around the answer itself, in formats that also mark the thinking.
_ANSWER_MARK = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_(?:RESPONSE|TEXT)|return|end)\|>")
# A server that drops special tokens leaves only the names of gpt-oss's channels.
_BARE_CHANNELS = re.compile(r"\Aanalysis(?=\S).*assistantfinal", re.DOTALL)
# The first line that has text keeps its indentation, since it may be code.
_LEADING_SPACE = re.compile(r"\s*\n|[ \t]*")
_TAG_IN_PATTERN = re.compile(r"(?:[<◁]|\\\[)[\\/|?]{0,4}(?:\w{1,12}[:_])?(?:think|thought|reasoning)", re.IGNORECASE)


def names_thinking(pattern: str) -> bool:
    """Return whether a regular expression spells out a tag of thinking, as one that checks a reply's format does."""
    return bool(_TAG_IN_PATTERN.search(pattern))


def without_thinking(text: str) -> str:
    """Return the text without its blocks of thinking, such as `<think>...</think>`. Other text is unchanged.

    A block that is never closed, as when the model ran out of tokens, runs to the end. A closing mark with no opening
    one ends a block that began with the text, since many chat templates put the opening mark in the prompt. A mark
    that follows a backtick is only being quoted.
    """
    kept: list[str] = []
    family, position = None, bare.end() if (bare := _BARE_CHANNELS.match(text)) else 0
    for mark in _MARK.finditer(text, position):
        kind, _, its_family = (mark.lastgroup or "").partition("_")
        if kind == "open" and not family:
            kept.append(text[position : mark.start()])
            family = its_family
        elif kind == "close" and family in (None, its_family):
            kept = kept if family else []
            space = _LEADING_SPACE.match(text, mark.end())
            family, position = None, space.end() if space else mark.end()
    if not family and not position:
        return text
    kept += [] if family else [text[position:]]
    pieces = (_ANSWER_MARK.sub("", piece).rstrip() for piece in kept)
    return "\n".join(filter(None, pieces))
