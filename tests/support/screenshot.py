"""Takes the README's picture of the page: a chat with SmolLM2, while other clients use the same server."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from . import SMOLLM
from .browser import Browser
from .page import Page
from .processes import Server

PICTURE = Path(__file__).parents[2] / "docs/page.png"
WINDOW = 1200, 680
QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string. No explanation."]
OTHER_CLIENTS = 3


def chat(page):
    page.fill("#temperature", "0")
    for question in QUESTIONS:
        page.ask(question)


def main():
    flags = "--decoding_type", "NGram", "--kv_cache_max_tokens", 4096
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        ThreadPoolExecutor() as clients,
        Server(SMOLLM, *flags) as server,
        Browser(profile) as browser,
    ):
        page = Page(browser)
        page.resize(*WINDOW)
        page.prefer("light")
        page.visit(server)
        for client in range(OTHER_CLIENTS):
            clients.submit(server.complete, prompt="Once upon a time", seed=client, max_tokens=800, ignore_eos=True)
        chat(page)
        page.screenshot(PICTURE)
    Image.open(PICTURE).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
