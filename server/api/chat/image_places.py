"""Sees to it that a chat's prompt has a placeholder for each image, and for nothing else."""

from dataclasses import replace

from ....protocol.errors import RequestError
from ....protocol.vision import Vision
from ...engine.control_tokens import Escaper
from ...engine.tokenizer import Tokenizer
from .turns import IMAGE, UNSEEN, ChatMessage, Turn


class ImagePlaces:
    def __init__(self, vision: Vision, tokenizer: Tokenizer) -> None:
        self._token = str(tokenizer.wrapped.convert_ids_to_tokens(vision.image_token))
        self._escaper = Escaper([self._token])

    def escape(self, turn: Turn) -> Turn:
        """Unlike other control tokens, this one stays text whoever writes it: no text comes with an image for it."""
        escaper = self._escaper
        return replace(
            turn,
            messages=[message.escaped_by(escaper) for message in turn.messages],
            tools=[tool.escaped_by(escaper) for tool in turn.tools],
            template_options=escaper.json(turn.template_options),
        )

    def check(self, prompt: str, images: int) -> None:
        if (places := prompt.count(self._token)) != images:
            raise RequestError(
                f"the chat template wrote {self._token} {places} times, but the messages have {images} images; "
                "use the template that came with the model",
                "prompt",
            )


def without_images_from_tools(turn: Turn) -> Turn:
    """For a model that takes none."""
    return replace(turn, messages=list(map(_with_notes_for_images, turn.messages)))


def _with_notes_for_images(message: ChatMessage) -> ChatMessage:
    if message.role != "tool" or not message.images:
        return message
    first, *later = message.text.split(IMAGE)
    lines = [first, *(line for text in later for line in (UNSEEN, text))]
    return replace(message, text="\n".join(filter(None, lines)), images=[])
