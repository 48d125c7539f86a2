"""Makes Markdown tables from the reports of run.py and cores.py, and draws the standard cases.

python bench/chart.py build/bench-gpu.json build/bench.json build/bench-cores.json \\
    --svg docs/performance.svg --page docs/performance.md
"""

import argparse
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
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
BEGIN, END = "<!-- tables from bench/chart.py -->\n", "<!-- end of tables -->\n"
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, TOP, LINE_HEIGHT, PANELS_ACROSS = 150, 330, 215, 56, 34, 2
PANEL_HEIGHT = LINE_HEIGHT * (len(STANDARD) + 1)
WIN, LOSS, RIVAL, FLOOR = "#1565c0", "#d84315", "#a8adb3", "#222222"
LEGEND = {"nextok": WIN, "nextok, slower": LOSS, "fastest rival": RIVAL, "reading the rows": FLOOR}


def fastest_rival(result: Result) -> tuple[float, str] | None:
    rivals = result.get("rivals", {}).items()
    return min(((rival["us"], name) for name, rival in rivals if rival["valid"]), default=None)


def is_loss(result: Result) -> bool:
    rival = fastest_rival(result)
    return rival is not None and rival[0] < result["us"]


def number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def speed_up(result: Result) -> str:
    rival = fastest_rival(result)
    if not rival:
        return "-"
    ratio = rival[0] / result["us"]
    return f"**{ratio:.2f}**" if is_loss(result) else number(ratio)


def whose(results: list[Result]) -> str:
    names = [rival[1] if (rival := fastest_rival(result)) else "-" for result in results]
    return names[0] if len(set(names)) == 1 else " / ".join(names)


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Rows": lambda r: f"{r['rows']:,}",
    "nextok, µs": lambda r: number(r["us"]) + ("" if r["valid"] else " (invalid)"),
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
    print_notes(report)


def print_notes(report: Result) -> None:
    results = report["results"]
    contested = [result for result in results if fastest_rival(result)]
    losses = sum(map(is_loss, contested))
    print(f"- nextok is slower on {losses} of the {len(contested)} inputs that have a rival.")
    slot, dense = report["slot_bytes"], report["dense_slot_bytes"]
    print(f"- A slot of 8,192 tokens takes {slot:,} bytes; TokenSpeed's tables take {dense:,}.")
    for kind, us in report.get("python_overhead_us", {}).items():
        print(f"- A call from Python with {kind} arrays on the CPU adds {us:.1f} µs.")
    if versions := [f"{name} {v}" for name, v in report.get("versions", {}).items() if v]:
        print(f"- Packages: {', '.join(versions)}.")
    for what in report.get("missing", ()):
        print(f"- Not measured: {what}.")
    for name, failures in report.get("failed", {}).items():
        print(f"- {name} failed on {len(failures)} of the inputs.")
    if untried := sum("rivals" not in result for result in results):
        print(f"- No rival was tried on {untried} of the inputs.")
    figures = [item for result in results for item in result.get("rivals", {}).items()]
    for name, count in Counter(name for name, figure in figures if not figure["valid"]).items():
        print(f"- {name} gave invalid results on {count} of the inputs, where it is left out.")
    print()


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def bar(x: float, y: float, width: float, colour: str, height: int = 12) -> str:
    return f'<rect x="{x}" y="{y}" width="{max(width, 1):.1f}" height="{height}" fill="{colour}"/>'


def panels(report: Result) -> Iterator[tuple[str, list[Result]]]:
    """A title and the standard cases, for each size of batch."""
    standard = [result for result in report["results"] if result["case"] in STANDARD]
    if not standard:
        raise SystemExit(f"the report from {report['hardware']} has no standard case to draw")
    for rows in sorted({result["rows"] for result in standard}):
        title = f"{report['hardware']}, {rows} row{'s' * (rows > 1)}, {report['dtype']}"
        yield title, [result for result in standard if result["rows"] == rows]


def draw_panel(title: str, results: list[Result], x: int, top: int) -> list[str]:
    scale = BAR_WIDTH / max(max(r["us"], (fastest_rival(r) or (0,))[0]) for r in results)
    shapes = [text(x, top - 10, title, 'font-weight="bold"')]
    for result in results:
        y = top + LINE_HEIGHT * list(STANDARD).index(result["case"])
        bars = [(result["us"], "", LOSS if is_loss(result) else WIN)]
        if rival := fastest_rival(result):
            bars.append((rival[0], rival[1].replace(",", " ").split()[0], RIVAL))
        for line, (us, name, colour) in enumerate(bars):
            shapes.append(bar(x, y + 13 * line, us * scale, colour))
            shapes.append(text(x + us * scale + 4, y + 13 * line + 10, f"{number(us)} {name}"))
        shapes.append(bar(x, y + 4, result["floor_us"] * scale, FLOOR, height=4))
    return shapes


def chart(reports: list[Result]) -> str:
    contents = [panel for report in reports for panel in panels(report)]
    width = LABEL_WIDTH + PANEL_WIDTH * PANELS_ACROSS
    height = TOP + PANEL_HEIGHT * math.ceil(len(contents) / PANELS_ACROSS) - LINE_HEIGHT
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(8, 18, "Microseconds a step", 'font-weight="bold"'),
    ]
    for i, (name, colour) in enumerate(LEGEND.items()):
        x = LABEL_WIDTH + 120 * i
        shapes += [bar(x, 8, 12, colour), text(x + 16, 18, name)]
    for i, (title, results) in enumerate(contents):
        down, across = divmod(i, PANELS_ACROSS)
        top = TOP + PANEL_HEIGHT * down
        if across == 0:
            labels = enumerate(STANDARD.values())
            shapes += [text(8, top + LINE_HEIGHT * line + 16, label) for line, label in labels]
        shapes += draw_panel(title, results, LABEL_WIDTH + PANEL_WIDTH * across, top)
    return "\n".join([*shapes, "</svg>\n"])


def tables(reports: list[Any]) -> str:
    with redirect_stdout(io.StringIO()) as output:
        for report in reports:
            (print_cores if isinstance(report, list) else print_report)(report)
    return output.getvalue()


def replace_tables(page: Path, markdown: str) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} needs these two lines around its tables:\n{BEGIN}{END}")
    page.write_text(f"{before}{BEGIN}\n{markdown}{END}{after}", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--svg", type=Path, help="draw a panel for each report and batch size")
    parser.add_argument("--page", type=Path, help="replace this page's tables, instead of printing")
    args = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in args.reports]
    if args.page:
        replace_tables(args.page, tables(reports))
    else:
        print(tables(reports), end="")
    if args.svg:
        args.svg.write_text(chart([r for r in reports if isinstance(r, dict)]), encoding="utf-8")


if __name__ == "__main__":
    main()
