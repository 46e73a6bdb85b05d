"""Copies of a checkpoint with something changed."""

import json
import shutil


def with_config(original, folder, **fields):
    shutil.copytree(original, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def ignored_lines(caplog):
    return [message for message in caplog.messages if "that are ignored" in message]
