"""A bound on the memory that the images of open sequences take."""

from collections import Counter
from collections.abc import Iterable

from ...protocol.messages import ImageSpan, Submit
from ...protocol.vision import MAX_QUEUED_IMAGE_BYTES


class QueuedImages:
    """The choices of a prompt have the very same tuple of images. It counts once, until the last of them has ended."""

    def __init__(self) -> None:
        self._nbytes = 0
        self._by_sequence: dict[int, tuple[ImageSpan, ...]] = {}
        self._holders = Counter[int]()  # by the tuple's id

    def has_room_for(self, submits: Iterable[Submit]) -> bool:
        return self._nbytes < MAX_QUEUED_IMAGE_BYTES or not any(submit.prompt.images for submit in submits)

    def add(self, sequence: int, submit: Submit) -> None:
        if images := submit.prompt.images:
            self._by_sequence[sequence] = images
            if not self._holders[id(images)]:
                self._nbytes += _size(images)
            self._holders[id(images)] += 1

    def discard(self, sequence: int) -> None:
        if images := self._by_sequence.pop(sequence, None):
            self._holders[id(images)] -= 1
            if not self._holders[id(images)]:
                del self._holders[id(images)]
                self._nbytes -= _size(images)


def _size(images: Iterable[ImageSpan]) -> int:
    return sum(len(span.tile.pixels) for span in images)
