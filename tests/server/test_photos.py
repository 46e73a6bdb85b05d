"""A real model, asked as its users ask it: by the official clients, through a router, and on the command line."""

import subprocess

import pytest
from PIL import Image, ImageDraw

from support import images
from support.image_chats import chat_parts, messages_parts, responses_parts
from support.image_host import ImageHost
from support.processes import COMMAND, Router, Server

pytestmark = pytest.mark.soak
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "--set", "mm_processor_kwargs.do_image_splitting=false"
QUESTION = "What word is written here?"


def sign(word):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).text((40, 50), word, "black", font_size=90)
    return image


def test_all_apis_read_a_sign_and_a_router_allows_only_its_own_places(oai, claude, tmp_path, monkeypatch):
    def chat(asked, parts):
        messages = [{"role": "user", "content": parts}]
        reply = oai(asked).chat.completions.create(model="m", messages=messages, max_tokens=16, temperature=0)
        return reply.choices[0].message.content

    def linked(url):
        return [{"type": "image_url", "image_url": {"url": url}}, *chat_parts(QUESTION)]

    monkeypatch.setenv("no_proxy", "*")
    file = images.as_file(sign("STOP"))
    (tmp_path / "sign.png").write_bytes(file)
    with ImageHost({"/sign": file}) as host, Server(*SMOLVLM, "--allowed_local_media_path", tmp_path) as server:
        answer = chat(server, chat_parts(file, QUESTION))
        assert "stop" in answer.lower()
        assert (
            "exit" in chat(server, chat_parts(images.as_file(sign("EXIT").convert("CMYK"), "JPEG"), QUESTION)).lower()
        )
        assert chat(server, linked((tmp_path / "sign.png").as_uri())) == answer

        greedy = {"model": "m", "extra_body": {"temperature": 0, "max_tokens": 16}}
        items = [{"role": "user", "content": responses_parts(file, QUESTION)}]
        assert oai(server).responses.create(input=items, **greedy).output_text == answer
        messages = [{"role": "user", "content": messages_parts(file, QUESTION)}]
        assert claude(server).messages.create(messages=messages, max_tokens=16, **greedy).content[0].text == answer

        with Router(tmp_path / "router.yaml", [], [server], allowed_media_domains=[host.host]) as router:
            assert chat(router, chat_parts(file, QUESTION)) == chat(router, linked(f"{host.url}/sign")) == answer
            with pytest.raises(Exception, match="needs the option allowed_local_media_path"):
                chat(router, linked((tmp_path / "sign.png").as_uri()))


def test_run_reads_a_sign(tmp_path):
    sign("STOP").save(tmp_path / "sign.webp")
    arguments = [COMMAND, "run", *SMOLVLM, QUESTION, "--image", tmp_path / "sign.webp", "--max_tokens", "16"]
    assert b"stop" in subprocess.run(arguments, capture_output=True, check=True).stdout.lower()
