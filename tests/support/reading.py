"""Checks of a rollout's or a task's page."""

from collections import Counter

NARROW = {"width": 390, "height": 844}


def assert_has_every_node(page, trace):
    ids = Counter(page.locator("[id]").evaluate_all("all => all.map((it) => it.id)"))
    assert [name for name, count in ids.items() if count > 1] == []
    assert [node for node in range(len(trace["nodes"])) if f"{trace['agent']['name']}-{node}" not in ids] == []


def assert_fits(page):
    """The page is no wider than the window, with everything folded as it opens and with everything unfolded."""
    widths = page.evaluate("""() => {
        const folded = document.documentElement.scrollWidth;
        for (const details of document.querySelectorAll("details")) details.open = true;
        return [folded, document.documentElement.scrollWidth];
    }""")
    assert max(widths) <= page.viewport_size["width"], page.url


def is_at_end(box):
    """Whether the box has more than fits, and shows the end of it."""
    return box.evaluate("(it) => it.scrollTop > 0 && it.scrollTop + it.clientHeight >= it.scrollHeight - 2")
