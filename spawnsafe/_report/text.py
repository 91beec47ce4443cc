"""Reports as plain text that fits a screen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from spawnsafe._report.finding import Finding, ReportFields

# A section names at most this many places, shared out among its kinds.
_PLACES = 20
_KINDS = 10
_BRIEF_PLACES = 8
_LARGE = 1 << 20
_CODE_LINES = 6
_BY_VALUE = "The ranks don't import the script: the code that they need from it is sent by value."


def whole(report: ReportFields) -> str:
    """Return what `print(report)` shows."""
    left_behind = _detailed("Left behind in the parent", [f for f in report.left_behind if f not in report.warnings])
    if report.way == "refused":
        return _join([*_refusal(report), *_brief("Also", report.warnings), *left_behind, *_sizes(report)])
    head = _fallback(report) if report.culprits else [f"The launch can run, by {report.way}."]
    head += [f"The children get {report.start}."] * bool(report.start)
    if report.main == "by value" and report.way == "spawn":
        head.append(_BY_VALUE)
    converted = _brief("Converted", report.conversions)
    return _join([*head, *_detailed("Take note", report.warnings), *left_behind, *converted, *_sizes(report)])


def refusal(report: ReportFields) -> str:
    """Return the message of a PreflightError."""
    sizes = _sizes(report) if report.copied_bytes + report.shared_bytes >= _LARGE else []
    return _join([*_refusal(report), *sizes])


def warning(report: ReportFields) -> str:
    """Return the message of a SpawnSafeWarning."""
    head = _fallback(report) if report.culprits else []
    return _join([*head, *_detailed("Take note", report.warnings)]).lstrip("\n")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def _refusal(report: ReportFields) -> list[str]:
    culprits = _detailed(_cannot_travel(report), report.culprits)[1:]
    return [*culprits, *_detailed("Forking instead is ruled out", report.fork_blockers)]


def _fallback(report: ReportFields) -> list[str]:
    return _detailed(f"The ranks are forked, because {_cannot_travel(report)}", report.culprits)[1:]


def _cannot_travel(report: ReportFields) -> str:
    count = sum(finding.count for finding in report.culprits)
    return f"{count:,} object{'s' * (count != 1)} can't be sent"


def _detailed(title: str, findings: list[Finding]) -> list[str]:
    """Return a section that has each kind once, with its places, its reason and its fix."""
    groups = _grouped(findings)
    lines = ["", f"{title}:"] if groups else []
    each = max(limit for limit in range(_PLACES + 1) if sum(min(limit, len(g)) for g in groups[:_KINDS]) <= _PLACES)
    for group in groups[:_KINDS]:
        lines += _places(group, each)
        lines.append(f"      {group[0].reason}")
        for index, line in enumerate(_merged_fix(group[:each])):
            lines.append(f"      {'     ' if index else 'Fix: '}{line}")
    rest = [finding for group in groups[_KINDS:] for finding in group]
    return [*lines, *(_places(rest, _BRIEF_PLACES) if rest else ())]


def _merged_fix(findings: list[Finding]) -> Iterator[str]:
    """Yield each sentence of these findings' fixes once, followed by the lines of code that go with it."""
    code: dict[str, dict[str, None]] = {}
    for finding in findings:
        under: dict[str, None] = {}
        for line in finding.fix.splitlines():
            if "# " in line:
                under[line] = None
            else:
                under = code.setdefault(line, {})
    for sentence, lines in code.items():
        yield sentence
        yield from (f"  {line}" for line in list(lines)[:_CODE_LINES])


def _brief(title: str, findings: list[Finding]) -> list[str]:
    groups = _grouped(findings)
    lines = ["", f"{title}:"] if groups else []
    for group in groups[:_KINDS]:
        lines += [f"{line}: {group[0].reason}" for line in _places(group, max(1, _BRIEF_PLACES // len(groups)))]
    return lines + [f"  and {len(groups) - _KINDS} more kinds"] * (len(groups) > _KINDS)


def _grouped(findings: list[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.reason), []).append(finding)
    return list(groups.values())


def _places(findings: list[Finding], limit: int) -> Iterator[str]:
    for finding in findings[:limit]:
        more = f" and {finding.count - 1:,} more like it, {finding.count:,} in all" if finding.count > 1 else ""
        yield f"  {finding.path}" + (f" ({finding.type})" if finding.type else "") + more
    if len(findings) > limit:
        rest, total = (sum(finding.count for finding in part) for part in (findings[limit:], findings))
        yield f"  and {rest:,} more, {total:,} in all"


def _sizes(report: ReportFields) -> list[str]:
    lines = []
    for title, total, parts in (
        ("Copied", report.copied_bytes, report.largest_copied),
        ("Shared", report.shared_bytes, report.largest_shared),
    ):
        if total:
            lines.append(f"{title}: {size(total)}")
            lines += [f"  {size(part.size):>9}  {part.path} ({part.type})" for part in parts]
    return ["", *lines] if lines else []


def _join(lines: Iterable[str]) -> str:
    # Names and keys are the user's text, and must not be able to break a line or drive a terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
