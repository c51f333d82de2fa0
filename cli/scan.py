"""`rollstream scan`"""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from ..configs.scan import ScanConfig, load_scan
from ..pipeline.files.base import Location
from ..pipeline.results.findings import Finding
from ..pipeline.results.folder import RunFolder
from ..workers.host.process import raise_file_limit
from ..workers.local.scan.prompt import write_prompt
from ..workers.local.scan.reader import part_characters
from ..workers.local.scan.scanner import Scanner
from ..workers.local.scan.sections import Position, take_part
from .exits import Exit
from .formatting import counted, natural_order
from .logs import set_up_logging
from .terminal import dollars, one_line, say, show

CAVEAT = "These findings are model-labelled. Their agreement with people is not measured, so read the cited steps."
PROGRESS_SECONDS = 5
LISTED_FINDINGS, LISTED_STEPS, LISTED_ERRORS = 50, 8, 5


def scan(
    folder: Location,
    config: Path | None,
    limit: int | None,
    fresh: bool,
    dry_run: bool,
    as_json: bool,
    url: str | None,
    **options: Any,
) -> int:
    set_up_logging()
    raise_file_limit()
    settings = load_scan(config, options)
    scanner = Scanner(RunFolder(folder), settings)
    if dry_run:
        scanner.plan(fresh, limit)
        return _preview(scanner, settings, as_json)
    with scanner.stored.lock():
        scanner.plan(fresh, limit)
        reused = sum(finding.flagged is not None for finding in scanner.findings.values())
        to_read = counted(len(scanner.waiting), "transcript")
        say(f"Scan {settings.scan_name}: {settings.model} reads {to_read}; reusing {counted(reused, 'finding')}.")
        try:
            asyncio.run(scanner.run(url, _Progress(scanner).update))
        except KeyboardInterrupt:
            say(f"Interrupted. The same command goes on from here. {_cost(scanner)}")
            return Exit.INTERRUPTED
    figures = _figures(scanner, settings)
    show(json.dumps(figures, indent=2) if as_json else _summary(scanner, figures))
    if scanner.stopped_because:
        say(f"The scan has stopped: {one_line(scanner.stopped_because, 1000)}\nFix that, and run the command again.")
    return Exit.FAILURES if figures["failed"] or scanner.stopped_because else Exit.OK


class _Progress:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._total, self._due = scanner, len(scanner.waiting), time.monotonic() + PROGRESS_SECONDS

    def update(self, held_because: str | None) -> None:
        if time.monotonic() >= self._due:
            self._due, scanner = time.monotonic() + PROGRESS_SECONDS, self._scanner
            answers = Counter(finding.flagged for finding in scanner.findings.values())
            cost = f", {dollars(scanner.spend.usd)}" if scanner.spend.is_known else ""
            held = f"; waiting, because {one_line(held_because)}" if held_because else ""
            done = self._total - len(scanner.waiting)
            say(f"{done}/{self._total}, {answers[True]} flagged, {answers[None]} failed{cost}{held}")


def _preview(scanner: Scanner, settings: ScanConfig, as_json: bool) -> int:
    first, characters = None, 0
    for _, _, sections in scanner.rollouts():
        part, following = take_part(sections, Position(), part_characters(settings))
        prompt = write_prompt(settings.asked, part, 1, following.section == len(sections))
        first = first or prompt
        characters += len(prompt.instructions + settings.asked) + sum(it.size for it in sections)
    if as_json:
        figures = {"transcripts": len(scanner.waiting), "characters": characters, "first": first and first._asdict()}
        show(json.dumps(figures, indent=2))
    elif first:
        show("\n\n".join(first))
    to_read = counted(len(scanner.waiting), "transcript")
    say(f"{settings.model} would read {to_read}, roughly {characters // 4:,} tokens in all. Nothing was sent.")
    return Exit.OK


def _in_order(scanner: Scanner) -> list[Finding]:
    return sorted(scanner.findings.values(), key=lambda finding: natural_order(finding.rollout))


def _figures(scanner: Scanner, settings: ScanConfig) -> dict[str, Any]:
    answers, spend = Counter(finding.flagged for finding in scanner.findings.values()), scanner.spend
    return {
        "scan": settings.scan_name,
        "question": settings.asked,
        "model": settings.model,
        "model_labelled": True,
        "note": CAVEAT,
        "flagged": answers[True],
        "not_flagged": answers[False],
        "failed": answers[None],
        "not_scanned": len(scanner.revisions) - len(scanner.findings) + scanner.never_started,
        "stopped_because": scanner.stopped_because,
        "cost": {
            "usd": None if spend.unpriced_calls or (scanner.tokens.answers and not spend.is_known) else spend.usd,
            "input_tokens": scanner.tokens.read,
            "output_tokens": scanner.tokens.written,
        },
        "findings": [msgspec.to_builtins(it) for it in _in_order(scanner) if it.flagged is not False],
    }


def _cost(scanner: Scanner) -> str:
    tokens, spend = scanner.tokens, scanner.spend
    if not tokens.answers and not spend.is_anything:
        return "No call was answered, so this cost nothing."
    price = dollars(spend.usd) if spend.is_known else "an unknown amount (set `price` in --config)"
    return f"This cost {price}: {counted(tokens.answers, 'answer')}, {tokens.read:,} tokens in, {tokens.written:,} out."


def _summary(scanner: Scanner, figures: dict[str, Any]) -> str:
    findings, lines = _in_order(scanner), []
    for finding in [it for it in findings if it.flagged][:LISTED_FINDINGS]:
        steps = ", ".join(step.label for step in finding.steps[:LISTED_STEPS]) or "no step cited"
        lines.append(f"flagged {finding.rollout} ({steps}): {one_line(finding.explanation, 400)}")
    if (more := figures["flagged"] - LISTED_FINDINGS) > 0:
        lines.append(f"... and {more:,} more; --json lists them all.")
    for finding in [it for it in findings if it.flagged is None][:LISTED_ERRORS]:
        lines.append(f"failed {finding.rollout}: {one_line(finding.error or '', 400)}")
    counts = [
        f"{figures[key]:,} {key.replace('_', ' ')}" for key in ("flagged", "not_flagged", "failed", "not_scanned")
    ]
    lines.append(f"Scan {figures['scan']}, by {figures['model']}: {', '.join(counts)}")
    if scanner.never_started:
        lines.append(f"Cancelled before they began, and so not scanned: {scanner.never_started:,}")
    if figures["failed"]:
        lines.append("The same command tries the failed ones again.")
    lines.append(_cost(scanner))
    return "\n".join(lines + ([CAVEAT, f"Findings: {scanner.stored.path}"] if findings else []))
