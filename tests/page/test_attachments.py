"""Choosing, pasting and dropping images."""

import base64
import io
import json

import pytest
from PIL import Image

from support import image_chats, images
from support.browser import PHONE
from support.image_chats import chat_parts, data_url
from support.processes import Server

pytestmark = pytest.mark.slow
CAT, DOG = images.as_file(images.picture(30, 12, 1)), images.as_file(images.picture(12, 30, 2))
EXIF_ORIENTATION = 0x112


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with Server(image_chats.save(tmp_path_factory.mktemp("seeing"))) as server:
        yield server


def choose(page, path):
    chooser = page.call("Runtime.evaluate", expression="document.getElementById('chooser')")["result"]
    page.call("DOM.setFileInputFiles", files=[str(path)], objectId=chooser["objectId"])


def hand_over(page, how, *files):
    event = {
        "paste": "ClipboardEvent('paste', {clipboardData: data})",
        "drop": "DragEvent('drop', {dataTransfer: data})",
    }
    page.run(
        f"""{{
            const data = new DataTransfer();
            for (const bytes of {json.dumps([list(file) for file in files])}) {{
                data.items.add(new File([new Uint8Array(bytes)], "a.png", {{type: "image/png"}}));
            }}
            document.dispatchEvent(new {event[how]});
        }}"""
    )


def attached(page, count):
    page.wait_until(lambda: len(page.each("#attachments img", "1")) == count, "#composer")
    return page.each("#attachments img", "node.src")


def test_images_go_with_their_message_and_stay_in_the_chat(seeing, page):
    page.visit(seeing)
    page.resize(*PHONE)
    hand_over(page, "paste", CAT)
    hand_over(page, "paste", CAT)
    hand_over(page, "drop", b"no image", DOG)  # together, as a later drop would clear the message
    attached(page, 3)
    assert "a.png is not an image" in page.text("#attachment-problem")
    page.run("document.querySelector('#attachments button').click()")
    page.visit(seeing)
    assert attached(page, 2) == [data_url(CAT), data_url(DOG)] and not page.clipped()
    page.ask("Who?", "Pets.")
    page.visit(seeing)
    page.ask("Why?", "Fur.")
    assert [message["content"] for message in page.sent()[-1]["messages"]] == [
        chat_parts(CAT, DOG, "Who?"),
        "Pets.",
        "Why?",
    ]
    assert page.each(".pictures img", "node.naturalWidth") == [30, 12] and not page.clipped()


def test_a_large_photo_is_made_smaller_and_stays_upright(seeing, page, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6  # a quarter turn
    Image.effect_noise((3000, 1500), 64).save(tmp_path / "photo.jpg", exif=exif)
    page.visit(seeing)
    choose(page, tmp_path / "photo.jpg")
    (url,) = attached(page, 1)
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (1024, 2048)


def test_a_model_without_images_is_offered_none(server, page):
    page.visit(server)
    hand_over(page, "paste", CAT)
    page.wait_for("#attachment-problem", "does not take images")
    assert not page.text("#attach")
