"""Speeds as bars, each workload's relative to its fastest peer."""

COLOURS = "#1f6feb", "#8c959f", "#afb8c1", "#d4a72c"
LEFT = 190
WIDTH = 420
BAR = 18


def chart(names: list[str], seconds: dict[str, list[float]]) -> str:
    speeds = {workload: [min(own[1:]) / time for time in own] for workload, own in seconds.items()}
    scale = WIDTH / max(map(max, speeds.values()))
    y = 12
    shapes = []
    for workload, own in speeds.items():
        shapes.append(f'<text x="10" y="{y + 13}" font-weight="bold">{workload}</text>')
        for name, colour, speed in zip(names, (*COLOURS[: len(names) - 1], COLOURS[-1]), own, strict=True):
            shapes += [
                f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{speed * scale:.0f}" height="{BAR - 3}" fill="{colour}"/>',
                f'<text x="{LEFT + speed * scale + 6:.0f}" y="{y + 13}">{speed:.2f}x</text>',
            ]
            y += BAR
        y += 12
    size = f'width="{LEFT + WIDTH + 60}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
