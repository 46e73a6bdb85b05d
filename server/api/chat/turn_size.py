"""Limits on what a chat template is given. It copies text, repeats names and indents JSON, all before we see any."""

import contextlib
import json
from typing import Any

from ....protocol.errors import RequestError
from ...engine.json_size import check_elements, check_size, levels, measure
from ...engine.text_size import check_text_size
from ..bodies import Json
from .turns import Turn

MAX_NAME_CHARACTERS = 1024
MAX_INDENTATION = 2**22  # the depths of all JSON values, added up
FEW_MESSAGES = 128  # some templates take quadratic time
LITTLE_INDENTATION = 2**15


def check_turn(turn: Turn, variables: Json) -> bool:
    """Returns whether the turn is so large that its template may run for long."""
    calls = [call for message in turn.messages for call in message.calls]
    names = [name or "" for message in turn.messages for name in (message.name, message.call_id)]
    names += [name for call in calls for name in (call.name, call.id)]
    if max(map(len, names), default=0) > MAX_NAME_CHARACTERS:
        raise RequestError(f"a name or an id in the messages has over {MAX_NAME_CHARACTERS} characters", "prompt")

    texts = [text for message in turn.messages for text in (message.text, message.thought)]
    texts += [call.arguments for call in calls]
    texts += [tool.description or "" for tool in turn.tools]
    check_text_size(sum(map(len, [*texts, *names])))

    arguments = _decode_arguments([call.arguments for call in calls])
    values = [*arguments, *(tool.parameters for tool in turn.tools), turn.template_options, variables]
    indentation = sum(depth * count for depth, count in enumerate(levels(values)))
    if indentation > MAX_INDENTATION:
        raise RequestError("the JSON in the tools, calls and documents has too many values too deep", "prompt")
    return len(turn.messages) > FEW_MESSAGES or indentation > LITTLE_INDENTATION


def _decode_arguments(texts: list[str]) -> list[Any]:
    decoded = []
    elements = 0
    for text in texts:
        size = measure(text.encode())
        elements += size.elements
        check_elements(elements, "the history of calls", "prompt")
        check_size(size, "an earlier call", "prompt")
        with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short stays text
            decoded.append(json.loads(text))
    return decoded
