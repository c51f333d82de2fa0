"""Damages JSON values, for property tests of what we parse."""

import json

from hypothesis import strategies as st


def paths_in(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [prefix, *(path for key, child in children for path in paths_in(child, (*prefix, key)))]


def damaged(data, value):
    """The value, with one part of it replaced."""
    holder = [json.loads(json.dumps(value))]
    *parents, last = (0, *data.draw(st.sampled_from(paths_in(value))))
    place = holder
    for key in parents:
        place = place[key]
    place[last] = data.draw(st.sampled_from([None, 7, "x", [], [7], {}, {"type": 7}, [{"type": "text"}]]))
    return holder[0]
