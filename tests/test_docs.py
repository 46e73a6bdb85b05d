"""The manual's links lead somewhere, its repeated figures agree, and the README's code runs."""

import math
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
SOURCE_PATH = r"(?:actors|benchmarks|gpu|protocol|server|tests)/[\w/]*(?:\.py)?"


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    links = map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", without_code))
    return [link for link in links if not link.scheme]


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in (README, *PAGES):
        for link in relative_links(page):
            target = page.parent / link.path if link.path else page
            if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
                broken.append(f"{page.name}: {link.geturl()}")
    assert broken == []


def test_every_file_and_function_that_the_manual_names_exists():
    missing = []
    for page in PAGES:
        for names, path in re.findall(rf"(?:`([\w.]+)`\s+in\s+)?`({SOURCE_PATH})`", prose(page)):
            if path.endswith("/example.py"):  # for the reader to write
                continue
            if not (ROOT / path).exists():
                missing.append(f"{page.name}: {path}")
            elif path.endswith(".py"):
                words = re.findall(r"\w+", (ROOT / path).read_text())
                missing += [f"{page.name}: {name} in {path}" for name in names.split(".") if name and name not in words]
    assert missing == []


def test_the_readme_lists_every_page():
    index = README.read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in index] == []


@pytest.mark.soak
def test_the_readmes_code_shows_the_same_bits(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    with names["llm"] as llm:
        assert capsys.readouterr().out == "True\n"

        # What it compares has tokens and logprobs, and the last bit of one logprob would have made it print False.
        first, second = (llm.generate(names["prompts"][0], names["params"]).outputs for _ in range(2))
        assert first == second
        best = second[0].logprobs[-1]
        token = second[0].token_ids[-1]
        best[token] = replace(best[token], logprob=math.nextafter(best[token].logprob, 0))
        assert first != second


def speed_table():
    """The cells of the workloads' rows on the page on performance. The first four are those in 16 bits."""
    rows = re.findall(r"^\| `\w+` \|.* to .*x \|.*", (ROOT / "docs/performance.md").read_text(), re.M)
    return [row.split(" | ") for row in rows]


def test_the_chart_shows_the_tables_seconds():
    seconds = [cell for row in speed_table()[:4] for cell in row[2:5]]
    chart = ElementTree.parse(ROOT / "docs/speed.svg")
    labels = [label.text for label in chart.findall("{*}text") if label.text.endswith(" s")]
    assert labels == [f"{cell} s" for cell in seconds]
    _, *bars = (int(bar.get("width")) for bar in chart.findall("{*}rect"))  # the first is the background
    pixels_per_second = max(bars) / max(map(float, seconds))
    assert bars == pytest.approx([float(cell) * pixels_per_second for cell in seconds], abs=0.5)


def test_the_readme_repeats_the_tables_speed_ups():
    speed_ups = [row[5].split()[0] for row in speed_table()]
    assert re.findall(r"\d\.\d\dx", README.read_text()) == speed_ups
