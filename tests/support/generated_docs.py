"""`make docs`: the parts of the manual that are drawn from the code, each between its two marker comments."""

import re
import runpy
import textwrap
from itertools import combinations
from pathlib import Path

import msgspec

from actors_engine.protocol.config import vllm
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


def listed(title, names):
    return textwrap.wrap(f"- {title}: {', '.join(names)}.", 120, subsequent_indent="  ")


def vllm_options():
    renamed = vllm.RENAMED | vllm.RENAMED_FOR_CHAT
    return [
        "| vLLM's option | Sets |",
        "| --- | --- |",
        *(f"| `{theirs}` | `{ours}` |" for theirs, ours in renamed.items()),
        *(f"| `{theirs}` | `{ours}`, to the opposite |" for theirs, ours in vllm.OPPOSITES.items()),
        f"| `{vllm.EXPERT_PARALLEL}` | `moe_tensor_parallel_size`, to 1 |",
        "",
        *listed("**Accepted, because they are always on**", (f"`{name}`" for name in vllm.ALWAYS_ON)),
        *listed("**Ignored, with a warning in the log**", (f"`{name}`" for name in vllm.MEANINGLESS)),
        *listed(
            "**Unsupported**, with an error that says what to do instead",
            (f"`{name}`" for name in vllm.LACKING if not any(each.startswith(f"{name}.") for each in renamed)),
        ),
    ]


def foreign_options():
    lacking = (f"`{name}`" + ("" if value is None else f" (`{value}`)") for name, value in LACKING.items())
    ignored = (f"`{name}`" for name in MEANINGLESS)
    return [
        *listed("**Ignored, with a warning in the log**, because they have no effect in this engine", ignored),
        *listed("**Unsupported: accepted only if null or with the value shown**", lacking),
    ]


def feature_pairs():
    """Says which pairs the tests cover, from the same table that the tests run."""
    choices = {"Drafters": features.DRAFTERS, "Grammar backends": features.GRAMMARS, "Quantisation": features.WEIGHTS}
    exceptions = {pair for names in choices.values() for pair in combinations(names, 2)}
    assert set(combinations(features.FEATURES, 2)) - set(features.PAIRS) == exceptions, "describe the new exception"
    others = [name for name, feature in features.FEATURES.items() if not feature.one_of]
    rule = (
        "Any two of the following features work together, except that an engine has only one drafter, one grammar "
        "backend and one kind of quantisation."
    )
    bullets = [f"- {kind}: {', '.join(names)}." for kind, names in (choices | {"Other features": others}).items()]
    items = [line for bullet in bullets for line in textwrap.wrap(bullet, 120, subsequent_indent="  ")]
    return [*textwrap.wrap(rule, 120), "", *items]


def speed_chart():
    chart = runpy.run_path(DOCS.parent / "benchmarks/chart.py")
    return chart["draw"](chart["read_seconds"]((DOCS / "performance.md").read_text()))


PARTS = {
    "foreign options": foreign_options(),
    "vllm options": vllm_options(),
    "feature pairs": feature_pairs(),
    "lifecycle": lifecycle(),
    "engine options": options(EngineConfig),
    "server options": options(ServerConfig),
}


def pages():
    def fill(match):
        return "\n".join([f"<!-- generated: {match[1]} -->", *PARTS[match[1]], "<!-- end -->"])

    marked = re.compile(r"<!-- generated: (.*?) -->.*?<!-- end -->", re.DOTALL)
    filled = {path: marked.sub(fill, path.read_text()) for path in DOCS.glob("*.md")}
    return filled | {DOCS / "speed.svg": speed_chart()}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
