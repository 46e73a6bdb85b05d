"""A tiny model that chats about images, and how each API spells one."""

import base64
import json

from . import images

# Like some published ones, it makes nothing of a content that is not a list, and its file is the processor's.
TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def save(folder):
    images.save("idefics3", folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def chat_parts(*parts):
    """Here and below, a part is a text or a file."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]


def responses_parts(*parts):
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
    ]


def messages_parts(*parts):
    source = {"type": "base64", "media_type": "image/png"}
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "source": source | {"data": base64.b64encode(part).decode()}}
        for part in parts
    ]
