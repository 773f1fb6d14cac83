"""`burnish ops`: what the library holds and how it measures, as rows and as text."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import burnish.nn
import burnish.ops
import burnish.optim
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.core.tensors import dtype_name
from burnish.ops.declaration import Op
from burnish.ops.registration import OPS
from burnish.report.op_bench import bench

Row = dict[str, Any]


def survey(name: str | None, device_name: str, measure: bool, case: str | None = None) -> list[Row]:
    """A row for each op, or for the one named. Measured, a row for each of their cases."""
    device = resolve_device(device_name)
    if name is not None and name not in OPS:
        raise BurnishError(f"There is no op {name!r}. The ops are {', '.join(sorted(OPS))}.")
    if case is not None and not (name and measure):
        raise BurnishError("--case picks what to time of one op. Name the op, and add --bench.")
    if name and case is not None and case not in OPS[name].op.cases:
        raise BurnishError(f"{name} has no case {case!r}. Its cases are {', '.join(OPS[name].op.cases)}.")
    if name and case is not None and OPS[name].op.cases[case].size == "beyond":
        raise BurnishError(f"{case} lies beyond the limits of {name}'s kernels, so there is nothing to time.")
    chosen = [OPS[each] for each in ([name] if name else sorted(OPS))]
    if not measure:
        return [_facts(each.op) for each in chosen]
    say = Progress(shown=True)
    return [row for each in chosen for row in bench(each, device, case, say)]


def any_wrong(rows: Sequence[Row]) -> bool:
    return any(found["faults"] for row in rows if "case" in row for found in _passes(row).values())


def describe(rows: Sequence[Row], in_full: bool) -> str:
    if rows and "case" in rows[0]:
        return _measurements(rows)
    if in_full:
        return "\n\n".join(map(_page, rows))
    return _aligned([[row["name"], row["summary"]] for row in rows])


def reference_page() -> str:
    """In Markdown, for the docs: what each declared op supports, and then all that the library exports."""
    parts = [
        "# Op reference",
        "`make docs` writes this page from the code. [The op library](../ops.md) explains the table.",
    ]
    parts.append(_support_table(survey(None, "cpu", measure=False)))
    for package in (burnish.ops, burnish.nn, burnish.optim):
        parts.append(f"## `{package.__name__}`")
        for name in sorted(package.__all__, key=str.lower):
            item = getattr(package, name)
            parts += [f"### `{name}`", f"```text\n{_call(item, name)}\n\n{inspect.getdoc(item)}\n```"]
    return "\n\n".join(parts)


def _call(item: Any, name: str) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(item).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def _support_table(rows: Sequence[Row]) -> str:
    head = ["Op", "Computes", *_support(rows[0])]
    lines = [head, ["---"] * len(head)]
    lines += [[f"`{row['name']}`", row["summary"].replace("*", r"\*"), *_support(row).values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _facts(op: Op) -> Row:
    function = getattr(burnish.ops, op.name)
    return {
        "name": op.name,
        "summary": op.summary,
        "call": _call(function, f"burnish.ops.{op.name}"),
        "doc": inspect.getdoc(function),
        "kernels": [kernel.name for kernel in op.kernels],
        "dtypes": list(map(dtype_name, op.dtypes)),
        "peers": [peer.name for peer in op.peers],
        "ragged": op.ragged or None,
        "backward": op.has_backward,
        "deterministic": op.deterministic,
        "lossy": op.lossy.how if op.lossy else None,
        "limits": op.limits or None,
        "cases": list(op.cases),
        "cards": list(op.cards),
    }


def _support(row: Row) -> dict[str, str]:
    return {
        "Dtypes": ", ".join(row["dtypes"]) or "integers",
        "Ragged lengths": f"by `{row['ragged']}`" if row["ragged"] else "no",
        "Backward": "yes" if row["backward"] else "no",
        "`vmap`": "yes",
        "Deterministic": "yes" if row["deterministic"] else "no",
        "Lossy": row["lossy"] or "no",
        "Size limits": row["limits"] or "none",
        "Has run on": ", ".join(row["cards"]) or "no GPU yet",
    }


def _passes(row: Row) -> dict[str, Row]:
    return {"forward": row} | ({"training": row["training"]} if row["training"] else {})


def _page(row: Row) -> str:
    lists = [[key, ", ".join(row[key]) or "none"] for key in ("kernels", "peers", "cases")]
    support = [[key.strip("`").lower(), words] for key, words in _support(row).items()]
    return "\n\n".join([row["call"], row["doc"], _aligned([*lists, *support])])


def _measurements(rows: Sequence[Row]) -> str:
    table = [["op", "case", "pass", "kernel", "ms", "peer", "speedup", "on device", "error", "peak MB", "of floor"]]
    notes: list[str] = []
    for row in rows:
        for label, found in _passes(row).items():
            table.append([row["name"], row["case"], label, row["kernel"], *_figures(found)])
            notes.extend(f"{row['name']} {row['case']} {label}: {note}" for note in _notes(found))
        if (loss := row["approximation_error"]) is not None:
            notes.append(f"{row['name']} {row['case']} is lossy: {loss:.1e} from what it approximates")
    return "\n".join([f"On {rows[0]['card']}. Training is the forward and the backward.", _aligned(table), *notes])


def _figures(found: Row) -> list[str]:
    if found["ms"] is None:
        return ["wrong", "-", "-", "-", f"{found['error']:.1e}", "-", "-"]
    peak = "-" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 1e6:.0f}"
    alone = found["on_device"]
    against = [found["peer"], f"{found['speedup']:.2f}x", f"{alone['speedup']:.2f}x" if alone else "-"]
    return [f"{found['ms']:.3f}", *against, f"{found['error']:.1e}", peak, f"{found['floor_fraction']:.1%}"]


def _notes(found: Row) -> Iterator[str]:
    for times in (found["kernels_ms"], found["peers_ms"]):
        if len(times) > 1:
            yield ", ".join(f"{name} {times[name]:.3f} ms" for name in sorted(times, key=times.get))
    yield from (f"{name} is wrong: {fault}" for name, fault in found["faults"].items())
    yield from (f"peer {name}: {fault}" for name, fault in found["peer_faults"].items())


def _aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
