"""Putting a prompt's images in the places of their tokens."""

import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from ...actors.images.decoder import ImageDecoder
from ...protocol.errors import RequestError
from ...protocol.messages import ImageSpan
from ...protocol.messages.images import Decoded, Undecodable
from ...protocol.model_info import ModelInfo
from ...protocol.vision import MAX_PROMPT_PIXELS
from .cancellation import check_cancelled
from .tokenizer import Tokenizer

PARAM = "image"
CACHED_BYTES = 2**28  # of decoded images, since a chat sends all its images again with each turn


@contextlib.contextmanager
def image_decoder(model: ModelInfo) -> Iterator[ImageDecoder | None]:
    with ImageDecoder(model.vision) if model.vision else contextlib.nullcontext() as decoder:
        yield decoder


class Images:
    def __init__(self, model: ModelInfo, tokenizer: Tokenizer, decoder: ImageDecoder | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._decoder = decoder
        self._cache = OrderedDict[tuple[int, bytes], Decoded]()  # by salt and digest, least recently used first
        self._cached_bytes = 0
        self._lock = threading.Lock()

    @property
    def most(self) -> int:
        """In one prompt."""
        return self._model.vision.most_images if self._model.vision else 0

    @property
    def placeholder(self) -> str:
        """The text that stands for one image in a prompt."""
        return self._model.vision.placeholder if self._model.vision else ""

    def check_count(self, count: int) -> None:
        model = self._model
        if count and not model.vision:
            cause = model.why_no_images or f"it is {model.purpose}, of the type {model.family}"
            raise RequestError(f"this model takes no images: {cause}", PARAM)
        if count > self.most:
            raise RequestError(f"the prompt has {count} images, but limit_mm_per_prompt allows {self.most}", PARAM)

    def check(self, files: Sequence[bytes]) -> None:
        """Raises what a prompt with these images would. It blocks."""
        self.check_count(len(files))
        list(self._decode_all(files, salt=""))

    def expand(
        self, tokens: Sequence[int], files: Sequence[bytes], salt: str
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        """The tokens with each image's in the place of its one, and where the images then lie. It blocks."""
        self.check_count(len(files))
        if not files:
            return tuple(tokens), ()
        assert self._model.vision
        image_token = self._model.vision.image_token
        if (places := tokens.count(image_token)) != len(files):
            raise RequestError(
                f"the prompt has places for {places} images, but there are {len(files)}; "
                f"it must hold {self.placeholder} once for each",
                PARAM,
            )
        expanded: list[int] = []
        spans = []
        images = self._decode_all(files, salt)
        for token in tokens:
            if token != image_token:
                expanded.append(token)
                continue
            for piece in next(images).pieces:
                if isinstance(piece, str):
                    expanded += self._tokenizer.encode(piece, add_special_tokens=False)
                else:
                    spans.append(ImageSpan(len(expanded), piece))
                    expanded += [image_token] * len(piece)
        return tuple(expanded), tuple(spans)

    def _decode_all(self, files: Sequence[bytes], salt: str) -> Iterator[Decoded]:
        pixels = 0
        for number, file in enumerate(files, 1):
            decoded = self._decode(file, salt)
            if isinstance(decoded, Undecodable):
                raise RequestError(f"image {number} {decoded.cause}", PARAM)
            pixels += decoded.nbytes // 3
            if pixels > MAX_PROMPT_PIXELS:
                raise RequestError(
                    f"with image {number}, the prompt's images have more than {MAX_PROMPT_PIXELS:,} pixels as the "
                    "model reads them; send fewer, or have them reduced with mm_processor_kwargs",
                    PARAM,
                )
            yield decoded

    def _decode(self, file: bytes, salt: str) -> Decoded | Undecodable:
        assert self._decoder
        key = hash(salt), hashlib.sha256(file).digest()  # /tokenize takes a salt of any length
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        decoded = self._decoder.decode(file, check_cancelled)
        with self._lock:
            if isinstance(decoded, Decoded) and key not in self._cache:
                self._cache[key] = decoded
                self._cached_bytes += decoded.nbytes
                while self._cached_bytes > CACHED_BYTES:
                    self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return decoded
