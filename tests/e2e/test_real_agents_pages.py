"""Traces of the real agents, in headless Chromium. `make test-agents` runs these, with no network."""

import re

import pytest
from playwright.sync_api import expect

from ..support.browser import new_page, start_dashboard
from ..support.director import Director
from ..support.pictures import RED_PNG
from ..support.reading import NARROW, assert_fits, assert_has_every_node

pytestmark = pytest.mark.agents


@pytest.mark.parametrize("name", ["pi", "claude-code", "codex"])
def test_a_rollout_reads_in_order_and_its_twin_differs_only_in_ids(name, preset_seat, model, project, monkeypatch):
    Director(model)
    # Pi refuses to compact so short a session.
    followups = ["[[sh:ls /nowhere]]", *["/compact"] * (name != "pi"), "[[say:Done]]"]
    (project.path / "red.png").write_bytes(RED_PNG)
    row = {"prompt": "[[sh:pwd]]", "followups": followups, "answer": "Done", "picture": "red.png"}
    project.config(
        [row], agent=preset_seat(name, **model.seat), rollouts=2, taskset={"prompt_images": ["{{ picture }}"]}
    )
    project.run("run", "run.toml", patience=500)
    # Chromium writes to HOME, and other tests check that the agents have left it empty.
    monkeypatch.setenv("HOME", str(project.path))
    with new_page(base_url=start_dashboard(project)) as page:
        page.goto("/runs/run/rollouts/0-0")
        assert_has_every_node(page, project.traces()["0-0"])
        in_order = page.locator("#agent-steps > .turn, .conversation > .step:not(.system)").all_text_contents()
        marks = [
            "Turn 1",
            "[[sh:pwd]]",
            "/workspace",
            "Turn 2",
            "[[sh:ls",
            "failed",
            f"Turn {len(followups) + 1}",
            "[[say",
        ]
        texts = iter(in_order)
        assert all(any(mark in text for text in texts) for mark in marks), in_order
        expect(page.locator(".conversation .picture").first).to_have_js_property("naturalWidth", 32)
        expect(page.locator(".conversation .assistant > .text").last).to_have_text("Done")
        page.get_by_role("link", name="First failed call").click()
        expect(page.locator(".tool.target .result")).to_contain_text("No such file")
        page.set_viewport_size(NARROW)
        assert_fits(page)
        page.goto("/runs/run/tasks/0")
        # The model counts tokens anew for each call, and Claude Code reports those counts when it compacts.
        # It also repeats the time that Codex measured, and a time in a model's own words counts as a difference.
        changed = page.locator(".changed:visible", has_not_text=re.compile(r"Got Chunk ID: \w+\s+Wall time"))
        expect(changed.locator(".a b")).to_have_text(["Compact conversation"] * (name == "claude-code"))
        expect(page.locator(".ids", has_text="pwd").first).to_be_attached()
        assert_fits(page)
