"""Draws docs/speed.svg from the first table of docs/performance.md. `make docs` calls it."""

COLOURS = {"actors-engine": "#1f6feb", "llama.cpp": "#8c959f", "OpenVINO": "#d4a72c"}
LABELS_WIDTH = 190
BARS_WIDTH = 420
ROW_HEIGHT = 18
GAP = 12

Seconds = dict[str, dict[str, float]]  # by workload, and then by engine


def read_seconds(page: str) -> Seconds:
    """Reads the first Markdown table on the page, which has a column for each engine."""
    table = next(paragraph for paragraph in page.split("\n\n") if paragraph.startswith("|"))
    titles, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: {engine: float(row[titles.index(engine)]) for engine in COLOURS} for row in rows}


def draw(seconds: Seconds) -> str:
    scale = BARS_WIDTH / max(max(times.values()) for times in seconds.values())
    shapes = [f'<text x="{LABELS_WIDTH}" y="20">Seconds for each workload (shorter is faster)</text>']
    y = ROW_HEIGHT + GAP
    for workload, times in seconds.items():
        shapes.append(f'<text x="10" y="{y + 13}" font-weight="bold">{workload}</text>')
        for engine, time in times.items():
            width = round(time * scale)
            shapes += [
                f'<text x="{LABELS_WIDTH - 8}" y="{y + 13}" text-anchor="end">{engine}</text>',
                f'<rect x="{LABELS_WIDTH}" y="{y}" width="{width}" height="15" fill="{COLOURS[engine]}"/>',
                f'<text x="{LABELS_WIDTH + width + 6}" y="{y + 13}">{time:.1f} s</text>',
            ]
            y += ROW_HEIGHT
        y += GAP
    size = f'width="{LABELS_WIDTH + BARS_WIDTH + 60}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
