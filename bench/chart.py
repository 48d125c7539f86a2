"""Prints Markdown tables from the benchmark's JSON reports, and draws their standard cases.

python bench/chart.py build/bench-gpu.json build/bench.json --svg docs/performance.svg
"""

import argparse
import json
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

Result = dict[str, Any]

STANDARD = {
    "standard/greedy": "Greedy",
    "standard/t1": "T 1.0",
    "standard/minp": "Min-p 0.05",
    "standard/topp": "Top-p 0.95",
    "standard/topk+p": "Top-k 50, top-p 0.9",
    "standard/full": "Full",
    "standard/full+logprobs": "Full + top-5 logprobs",
}
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, TOP, LINE_HEIGHT = 150, 330, 215, 52, 34
NEXTOK_COLOUR, RIVAL_COLOUR = "#1565c0", "#a8adb3"


def fastest_rival(result: Result) -> tuple[float, str] | None:
    rivals = result.get("rivals", {}).items()
    return min(((rival["us"], name) for name, rival in rivals if rival["valid"]), default=None)


def number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def speed_up(result: Result) -> str:
    rival = fastest_rival(result)
    if not rival:
        return "-"
    ratio = rival[0] / result["us"]
    return number(ratio) if ratio >= 1 else f"**{ratio:.2f}**"


def whose(results: list[Result]) -> str:
    names = [rival[1] if (rival := fastest_rival(result)) else "-" for result in results]
    return names[0] if len(set(names)) == 1 else " / ".join(names)


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Rows": lambda r: f"{r['rows']:,}",
    "nextok, µs": lambda r: number(r["us"]),
    "Times the floor": lambda r: f"{r['us'] / r['floor_us']:.2f}" if r["floor_us"] else "-",
    "Fastest rival, µs": lambda r: number(rival[0]) if (rival := fastest_rival(r)) else "-",
    "Speed-up": speed_up,
}


def print_markdown(head: list[str], rows: list[list[str]]) -> None:
    print("|", " | ".join(head), "|")
    print("|---" * len(head) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")
    print()


def print_table(cases: dict[str, list[Result]]) -> None:
    rows = []
    for name, results in cases.items():
        cells = [" / ".join(map(cell, results)) for cell in COLUMNS.values()]
        rows.append([STANDARD.get(name, f"`{name}`"), *cells, whose(results)])
    print_markdown(["Case", *COLUMNS, "Rival"], rows)


def print_columns(columns: dict[str, list[Result]], cell: Callable[[Result, str], str]) -> None:
    """The standard cases and their floor, with a column for each list of results."""
    floors = [min(results, key=lambda r: r["floor_us"]) for results in columns.values()]
    rows = [["Floor", *(cell(result, "floor_us") for result in floors)]]
    for results in zip(*columns.values(), strict=True):
        rows.append([STANDARD[results[0]["case"]], *(cell(result, "us") for result in results)])
    print_markdown(["Case", *columns], rows)


def print_cores(reports: list[Result]) -> None:
    """The reports of cores.py."""
    single = [report for report in reports if report["results"][0]["rows"] == 1]
    batched = {report["threads"]: report["results"] for report in reports if report not in single}
    print(f"## Back ends and threads: {reports[0]['hardware']}\n")
    print("Microseconds for one row on one core:\n")
    columns = {f"{r['results'][0]['backend']}, {r['dtype']}": r["results"] for r in single}
    print_columns(columns, lambda result, key: number(result[key]))
    alone = {result["case"]: result for result in batched[1]}

    def cell(result: Result, key: str) -> str:
        us, us_alone = result[key], alone[result["case"]][key]
        return f"{number(us)} ({result['bytes'] / us / 1e3:.0f} GB/s, {us_alone / us:.1f}x)"

    first = batched[1][0]
    print(f"Microseconds for {first['rows']} rows of f32 with {first['backend']}. The floor, on")
    print("the same threads, is the memory's bandwidth:\n")
    print_columns({f"{n} thread{'s' * (n > 1)}": results for n, results in batched.items()}, cell)


def print_report(report: Result) -> None:
    cases: dict[str, list[Result]] = {}
    for result in report["results"]:
        cases.setdefault(result["case"], []).append(result)
    first = report["results"][0]
    threads = "" if first["backend"] == "cuda" else f", {report['threads']} thread(s)"
    print(f"## {report['hardware']}: {first['backend']}, {report['dtype']}{threads}\n")
    floors = " / ".join(number(result["floor_us"]) for result in cases[first["case"]])
    print(f"Reading the rows of `{first['case']}` takes {floors} µs. Losses are in bold.\n")
    for is_standard in (True, False):
        if part := {name: r for name, r in cases.items() if (name in STANDARD) == is_standard}:
            print_table(part)
    slot, dense = report["slot_bytes"], report["dense_slot_bytes"]
    print(f"- A slot of 8,192 tokens takes {slot:,} bytes; TokenSpeed's tables take {dense:,}.")
    for kind, us in report.get("python_overhead_us", {}).items():
        print(f"- A call from Python with {kind} arrays on the CPU adds {us:.1f} µs.")
    if versions := [f"{name} {v}" for name, v in report.get("versions", {}).items() if v]:
        print(f"- Packages: {', '.join(versions)}.")
    for what in report.get("missing", ()):
        print(f"- Not measured: {what}.")
    for name, failures in report.get("failed", {}).items():
        print(f"- {name} failed on {len(failures)} inputs.")
    print()


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{max(width, 1):.1f}" height="12" fill="{colour}"/>'


def panel(report: Result, x: int) -> list[str]:
    """The standard cases at the report's largest batch."""
    standard = [result for result in report["results"] if result["case"] in STANDARD]
    if not standard:
        raise SystemExit(f"the report from {report['hardware']} has no standard case to draw")
    rows = max(result["rows"] for result in standard)
    results = [result for result in standard if result["rows"] == rows]
    scale = BAR_WIDTH / max(max(r["us"], (fastest_rival(r) or (0,))[0]) for r in results)
    title = f"{report['hardware']}, {rows} row{'s' * (rows > 1)}, {report['dtype']}"
    shapes = [text(x, TOP - 10, title, 'font-weight="bold"')]
    for result in results:
        y = TOP + LINE_HEIGHT * list(STANDARD).index(result["case"])
        bars = [(result["us"], "", NEXTOK_COLOUR)]
        if rival := fastest_rival(result):
            bars.append((rival[0], rival[1].replace(",", " ").split()[0], RIVAL_COLOUR))
        for line, (us, name, colour) in enumerate(bars):
            shapes.append(bar(x, y + 13 * line, us * scale, colour))
            shapes.append(text(x + us * scale + 4, y + 13 * line + 10, f"{number(us)} {name}"))
    return shapes


def chart(reports: list[Result]) -> str:
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(reports), TOP + LINE_HEIGHT * len(STANDARD)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(8, 18, "Microseconds a step", 'font-weight="bold"'),
        bar(LABEL_WIDTH, 8, 12, NEXTOK_COLOUR),
        text(LABEL_WIDTH + 16, 18, "nextok"),
        bar(LABEL_WIDTH + 70, 8, 12, RIVAL_COLOUR),
        text(LABEL_WIDTH + 86, 18, "the fastest rival"),
    ]
    shapes += [text(8, TOP + LINE_HEIGHT * i + 16, s) for i, s in enumerate(STANDARD.values())]
    for i, report in enumerate(reports):
        shapes += panel(report, LABEL_WIDTH + PANEL_WIDTH * i)
    return "\n".join([*shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--svg", type=Path, help="draw a panel for each report there")
    args = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in args.reports]
    for report in reports:
        print_report(report)
    if args.svg:
        args.svg.write_text(chart(reports), encoding="utf-8")


if __name__ == "__main__":
    main()
