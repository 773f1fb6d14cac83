"""The steps' results for a terminal."""

from collections.abc import Sequence

from burnish.agents.steps import Answer
from burnish.explore.history import fenced


def regions(found: Sequence[Answer]) -> str:
    if not found:
        return (
            "The model has no region: no product, attention, convolution, large reduction, scan, pooling or recurrence."
        )
    lines = [f"{'name':<23}  {'calls':>5}  {'ms':>9}  {'floor ms':>9}  {'headroom ms':>11}  region"]
    for region in found:
        ms, floor_ms = ("-" if region[name] is None else f"{region[name]:.4g}" for name in ("ms", "floor_ms"))
        figures = f"{region['count']:>5}  {ms:>9}  {floor_ms:>9}  {region['headroom_ms']:>11.4g}"
        code = "a vendor call" if region["vendor_call"] else region["best"]
        lines.append(f"{region['name']}  {figures}  {region['title']} ({code})")
    return "\n".join(lines)


def problem(found: Answer) -> str:
    best = found["best"]
    sections = {
        "The problem": found["statement"],
        "The best source" + (f", at {best['speedup']:.2f}x" if best and best["speedup"] else ""): best
        and fenced(best["source"]),
        "What torch.compile makes of it": found["compiled_source"] and fenced(found["compiled_source"]),
        "Schedules": found["schedule"],
        "Lessons": "\n".join(f"- {line}" for line in found["lessons"]),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)


def keeping(found: Answer) -> str:
    if not found["kept"]:
        return f"Not kept: {found['reason']}."
    return f"Kept {found['source']}, at {found['speedup']:.2f}x: {found['reason']}."
