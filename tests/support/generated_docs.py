"""`make docs`: the parts of the manual that are drawn from the code, each between its two marker comments."""

import re
import textwrap
from pathlib import Path

import msgspec

from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.config.options import describe, flatten
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.config.trtllm import LACKING, MEANINGLESS
from actors_engine.protocol.lifecycle import NEXT, State

from . import features

DOCS = Path(__file__).parents[2] / "docs"


def lifecycle():
    lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {State.WAITING}: submit"]
    lines.append(f"    [*] --> {State.PREPARING}: submit with a grammar")
    for state, moves in NEXT.items():
        for after in dict.fromkeys(moves.values()):
            lines.append(f"    {state} --> {after}: {', '.join(event for event in moves if moves[event] is after)}")
    return [*lines, "```"]


def options(kind):
    lines = ["| Option | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in flatten(kind).items():
        info, text = describe(field)
        if len(values := getattr(info, "values", ())) > 1:
            text += f" One of {', '.join(f'`{value}`' for value in values)}."
        default = (
            "" if field.default in (None, msgspec.NODEFAULT) else f"`{msgspec.json.encode(field.default).decode()}`"
        )
        text = text.replace("|", r"\|")  # even inside a code span, a bar would end the table's cell
        lines.append(f"| `{name}` | {default.replace(chr(34), '')} | {text} |")
    return lines


def foreign_options():
    def listed(title, names):
        return textwrap.wrap(f"- {title}: {', '.join(names)}.", 120, subsequent_indent="  ")

    lacking = (f"`{name}`" + ("" if value is None else f" (`{value}`)") for name, value in LACKING.items())
    return listed(
        "**Accepted with a line in the log**, as they mean nothing here", map("`{}`".format, MEANINGLESS)
    ) + listed("**Refused**, unless they are null or have the value shown", lacking)


PARTS = {
    "foreign options": foreign_options(),
    "feature pairs": features.table(),
    "lifecycle": lifecycle(),
    "engine options": options(EngineConfig),
    "server options": options(ServerConfig),
}


def pages():
    def fill(match):
        return "\n".join([f"<!-- generated: {match[1]} -->", *PARTS[match[1]], "<!-- end -->"])

    marked = re.compile(r"<!-- generated: (.*?) -->.*?<!-- end -->", re.DOTALL)
    return {path: marked.sub(fill, path.read_text()) for path in DOCS.glob("*.md")}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
