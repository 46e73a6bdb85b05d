"""The images of a step: encoding those that its rows reach, and laying the results out beside the rows."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ...protocol.messages import ImageSpan, ImageTile
from ..buffers import Buffers
from ..kernels.interface import Kernels, Rows
from ..layers.image_rows import ImageRows, StepRope
from ..layers.row_rotations import RowRotations
from ..models.vision import EncoderBuffers
from ..models.vision_model import VisionModel
from .batch import SequenceRows

CACHED_BYTES = 2**29  # of the encoder's results, in host memory


class EncoderCache:
    """A tile is encoded alone, so its result is the same whether it comes from here or not."""

    def __init__(self, ops: Kernels, vision: VisionModel, hidden_size: int, max_seq_len: int) -> None:
        self._device = ops.device
        self._vision = vision
        self._hidden_size = hidden_size
        tokens = min(vision.spec.most_tokens, max_seq_len)
        patches = tokens * vision.spec.merge_size**2
        self._buffers = EncoderBuffers(ops, Buffers(ops.device, patches), Buffers(ops.device, tokens))
        self._results = OrderedDict[tuple[str, bytes], NDArray[np.float32]]()  # least recently used first
        self._nbytes = 0

    def features(self, tile: ImageTile, namespace: str) -> NDArray[np.float32]:
        """[levels, tokens, hidden size]. The latest stays however large it is, since the next chunk will need it."""
        key = namespace, tile.digest  # a quick answer must not tell what a client with another salt has sent
        if key not in self._results:
            self._results[key] = self._encode(tile)
            self._nbytes += self._results[key].nbytes
            while self._nbytes > CACHED_BYTES and len(self._results) > 1:
                self._nbytes -= self._results.popitem(last=False)[1].nbytes
        self._results.move_to_end(key)
        return self._results[key]

    def _encode(self, tile: ImageTile) -> NDArray[np.float32]:
        assert self._vision.encoder
        levels = range(self._vision.spec.levels)
        out = [self._buffers.by_token(f"level {level}", len(tile), self._hidden_size) for level in levels]
        self._vision.encoder(tile, self._buffers, out)
        return np.stack([self._device.read(level) for level in out])


class StepImages:
    def __init__(self, ops: Kernels, vision: VisionModel, hidden_size: int, most_rows: int, max_seq_len: int) -> None:
        self._ops = ops
        self._rope = vision.rope
        device = ops.device
        self._cache = EncoderCache(ops, vision, hidden_size, max_seq_len) if vision.encoder else None
        self._spare_row = most_rows
        levels = vision.spec.levels if vision.encoder else 1
        self._features = device.zeros([levels, most_rows + 1, hidden_size], torch.float32)
        device.writer(self._features)[:, self._spare_row] = -0.0  # adding it changes no bit, not even of a zero
        self._moves = device.zeros([most_rows, 2], torch.int32)
        self._sources = device.zeros([most_rows], torch.int32)
        self._coordinates = device.zeros([most_rows, 3], torch.int32)
        self._rotations = device.zeros([most_rows, self._rope.table.shape[1] if self._rope else 1], torch.float32)
        self._row_numbers = device.put(torch.arange(most_rows, dtype=torch.int32))

    def lay_out(self, sequences: Sequence[SequenceRows], rows: int) -> bool:
        """Returns whether images matter to any row. If so, the forward pass must go by `view`."""
        if not any(map(self._is_affected, sequences)):
            return False
        device = self._ops.device
        sources = np.full(rows, -1)
        for sequence in sequences:
            for span in sequence.prompt.images:
                start = max(span.start, sequence.start)
                end = min(span.end, sequence.end)
                if start < end and self._cache:
                    at = np.s_[sequence.first_row + start - sequence.start : sequence.first_row + end - sequence.start]
                    features = self._cache.features(span.tile, sequence.prompt.namespace)
                    device.writer(self._features)[:, at] = features[:, start - span.start : end - span.start]
                    sources[at] = range(at.start, at.stop)
        with device.one_upload():
            device.writer(self._moves)[:rows] = np.stack([sources, sources], axis=1)
            device.writer(self._sources)[:rows] = np.where(sources < 0, self._spare_row, sources)
            if self._rope:
                by_sequence = [coordinates(each.prompt.images, each.start, each.end) for each in sequences]
                device.writer(self._coordinates)[: sum(map(len, by_sequence))] = np.concatenate(by_sequence)
        if self._rope:
            device.enqueue(lambda: self._look_up_rotations(rows))
        return True

    def view(self, rows: Rows) -> ImageRows:
        count = len(rows.slots)
        by_row = RowRotations(self._rotations, self._row_numbers[:count])
        return ImageRows(
            **vars(rows),
            features=self._features,
            moves=self._moves[:count],
            sources=self._sources[:count],
            rope=StepRope(by_row, self._rope.unrotated) if self._rope else None,
        )

    def _is_affected(self, sequence: SequenceRows) -> bool:
        """Under multimodal RoPE, an image moves the positions of all that follows it."""
        images = sequence.prompt.images
        if not images or sequence.end <= images[0].start:
            return False
        return bool(self._rope or (self._cache and sequence.start < images[-1].end))

    def _look_up_rotations(self, rows: int) -> None:
        assert self._rope
        positions = self._coordinates[:rows].long()[:, self._rope.axes]
        torch.gather(self._rope.table, 0, positions, out=self._rotations[:rows])


def coordinates(images: Sequence[ImageSpan], start: int, end: int) -> NDArray[np.int64]:
    """The time, the row and the column of each of these positions, for multimodal RoPE.

    Text counts on in all three. An image takes as many counts as its longer side has tokens.
    """
    positions = np.arange(start, end)
    result = np.repeat(positions[:, None], 3, axis=1)
    saved = 0
    for span in images:
        origin = span.start - saved
        saved += len(span.tile) - max(span.tile.rows, span.tile.columns)
        inside = (span.start <= positions) & (positions < span.end)
        rows, columns = np.divmod(positions[inside] - span.start, span.tile.columns)
        result[inside] = origin + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        after = positions >= span.end
        result[after] = positions[after, None] - saved
    return result
