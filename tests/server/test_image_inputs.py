"""Images from a prompt to its tiles: photos as people have them, bad ones, the limits, and the decoder's process."""

import json
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import trio
from PIL import Image

from actors_engine import ConfigError, DisaggregatedParams, RequestError, SamplingParams
from actors_engine.actors.cluster.links import LinkLostError
from actors_engine.actors.images import queued
from actors_engine.actors.images.decoder import ImageDecoder
from actors_engine.actors.images.files import open_upright
from actors_engine.protocol import messages as m
from actors_engine.protocol.errors import OverloadedError, UnavailableError
from actors_engine.protocol.messages.images import Decoded
from actors_engine.server.cli.main import serve
from actors_engine.server.cli.options import read_options
from actors_engine.server.cluster import link
from actors_engine.server.engine import images as engine_images
from actors_engine.server.engine.params import RequestOptions
from support.cluster import lender
from support.images import IMAGE, QWEN_PLACEHOLDER, LocalDecoder, as_file, picture, with_images
from support.local import generate, local_llm, local_runtime

PHOTO = picture(64, 40)
ONE_TOKEN = SamplingParams(max_tokens=1)
ORIENTATION = 0x0112

pytestmark = pytest.mark.usefixtures("no_image_worker")


@pytest.fixture(scope="module")
def llm(vision_model, no_image_worker):
    with local_llm(vision_model("idefics3"), limit_mm_per_prompt={"image": 3}, max_seq_len=200) as llm:
        yield llm


@pytest.fixture(scope="module")
def processor(llm):
    return llm._runtime.input_processor


def prompt_of(processor, *images, text=None, params=ONE_TOKEN):
    given = with_images("<image>" * len(images) if text is None else text, *images)
    return processor.admit(given, params, RequestOptions()).submits[0].prompt


def sideways():
    """As a phone saves an upright photo."""
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return as_file(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98, subsampling=0)


def png_of_size(width, height):
    """Only its header has that size."""
    file = as_file(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def half_transparent(mode):
    image = PHOTO.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 40))
    return image.quantize() if mode == "P" else image.convert(mode)


GREY = np.asarray(PHOTO.convert("L"))
ON_WHITE = Image.alpha_composite(Image.new("RGBA", PHOTO.size, "white"), half_transparent("RGBA"))
PHOTOS = {
    "JPEG that is turned by its EXIF": (sideways(), PHOTO),
    "CMYK JPEG": (as_file(PHOTO.convert("CMYK"), "JPEG", quality=98), PHOTO),
    "progressive JPEG": (as_file(PHOTO, "JPEG", quality=98, progressive=True, subsampling=0), PHOTO),
    "JPEG with a second picture": (as_file(PHOTO, "MPO", save_all=True, append_images=[picture(8, 8)]), PHOTO),
    "transparent PNG": (as_file(half_transparent("RGBA")), ON_WHITE),
    "transparent PNG with a palette": (as_file(half_transparent("P")), ON_WHITE),
    "PNG of 16 bits": (as_file(Image.fromarray(GREY.astype(np.uint16) * 257)), PHOTO.convert("L")),
    "WebP": (as_file(PHOTO, "WEBP", quality=98), PHOTO),
    "transparent WebP": (as_file(half_transparent("RGBA"), "WEBP", lossless=True), ON_WHITE),
    "animated GIF": (as_file(PHOTO, "GIF", save_all=True, append_images=[picture(64, 40, 1)]), PHOTO),
    "BMP": (as_file(PHOTO, "BMP"), PHOTO),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_a_photo_is_read_as_a_viewer_shows_it(kind):
    file, shown = PHOTOS[kind]
    opened = open_upright(file)
    assert (opened.mode, opened.size) == ("RGB", shown.size)
    assert np.abs(np.asarray(opened, int) - np.asarray(shown.convert("RGB"))).mean() < 10  # these formats lose detail


def test_every_form_of_an_image_gives_the_same_prompt(processor, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    array = np.array(PHOTO)
    channels_first = torch.from_numpy(array).permute(2, 0, 1)
    forms = [PHOTO, path, bytearray(as_file(PHOTO, "BMP")), array, channels_first, channels_first / 255]
    expected = prompt_of(processor, as_file(PHOTO))
    assert all(prompt_of(processor, form) == expected for form in forms)
    for given in (PHOTO, array[None]):  # without a list
        by_ids = {"prompt_token_ids": [IMAGE], "multi_modal_data": {"image": given}}
        assert processor.admit(by_ids, None, RequestOptions()).submits[0].prompt == expected

    path.write_bytes(sideways())
    assert prompt_of(processor, Image.open(path)) == prompt_of(processor, path)


def test_generate_takes_prompts_with_and_without_images(llm):
    params = SamplingParams(max_tokens=3, logprobs=0)
    prompts = [with_images("<image>?", PHOTO), "Text", with_images("<image>?", picture(64, 40, 1))]
    first, text, other = llm.generate(prompts, params)
    assert first.prompt == "<image>?" and first.prompt_token_ids.count(IMAGE) == 7 * 9
    assert first.outputs == llm.generate(prompts[0], params).outputs != other.outputs
    assert text.outputs == llm.generate(with_images("Text"), params).outputs


BAD_IMAGES = {
    "nothing": (b"", "is damaged, or is in none of these formats: JPEG, PNG"),
    "another format": (as_file(PHOTO, "TIFF"), "is in none of these formats"),
    "half a JPEG": (as_file(picture(300, 300), "JPEG")[:2000], "is damaged: image file is truncated"),
    "half a PNG": (as_file(PHOTO)[:1000], "is damaged"),
    "too many pixels": (png_of_size(8193, 8192), "has 8193 x 8192 pixels, but the limit is 67,108,864"),
    "too many pixels in Python": (Image.new("1", (8193, 8192)), "has 8193 x 8192 pixels"),
    "too many bytes": (bytes(2**25 + 1), "is larger than 32 MiB"),
    "a string": ("photo.jpg", "is a str; give a PIL image"),
    "floats beyond 1": (np.full((8, 8, 3), 200.0), "an array must hold uint8, or floats from 0 to 1"),
}


@pytest.mark.parametrize("kind", BAD_IMAGES)
def test_a_bad_image_is_refused_by_its_number(processor, kind):
    image, cause = BAD_IMAGES[kind]
    with pytest.raises(RequestError, match=rf"^image 2 .*{cause}") as caught:
        prompt_of(processor, PHOTO, image)
    assert caught.value.param == "image"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (with_images("<image>" * 4, *[PHOTO] * 4), "has 4 images, but limit_mm_per_prompt allows 3"),
        (with_images("<image><image>", PHOTO), "places for 2 images, but there are 1; it must hold <image> once"),
        (with_images("Text", PHOTO), "places for 0 images"),
        (with_images("<image>" * 3 + "?", *[PHOTO] * 3), "has 244 tokens, 243 of them for images, but max_seq_len"),
        ({"prompt": "a", "multi_modal_data": {"video": [PHOTO]}}, "holds 'video', which is not supported"),
        ({"prompt": "a", "multi_modal_data": [PHOTO]}, "multi_modal_data must be a mapping"),
        ({"prompt": "a", "mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs is not supported in a prompt"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(llm, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompt)


def test_other_limits_of_a_prompt(processor, monkeypatch):
    with pytest.raises(RequestError, match="with images cannot be truncated"):
        prompt_of(processor, PHOTO, params=SamplingParams(truncate_prompt_tokens=50))
    monkeypatch.setattr(engine_images, "MAX_PROMPT_PIXELS", 3000)
    with pytest.raises(RequestError, match="with image 2, the prompt's images have more than 3,000 pixels"):
        prompt_of(processor, PHOTO, PHOTO)


def test_a_file_is_decoded_once_while_there_is_room_for_it(processor, monkeypatch):
    first, second = (as_file(picture(64, 40, seed)) for seed in (11, 12))
    monkeypatch.setattr(engine_images, "CACHED_BYTES", 8000)  # for one
    processor.image_decoder.files.clear()
    for file in (first, first, second, first):
        prompt_of(processor, file)
    assert processor.image_decoder.files == [first, second, first]


def test_a_file_is_decoded_once_for_each_salt(processor):
    file = as_file(picture(64, 40, 13))
    prompt = with_images("<image>", file)
    processor.image_decoder.files.clear()
    for salt in ("one", "other", "one"):
        processor.admit(prompt, ONE_TOKEN, RequestOptions(cache_salt=salt))
    processor.admit(prompt | {"cache_salt": "other"}, ONE_TOKEN, RequestOptions(cache_salt="outranked"))
    assert processor.image_decoder.files == [file, file]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("gemma3-multimodal", {}, "those of gemma3 are not supported, only those of idefics3, smolvlm, qwen3_vl"),
        ("llama", {}, "it is a model that generates text, of the type llama"),
        ("qwen3.5", {}, "its checkpoint has no preprocessor_config.json"),
        ("idefics3", {"language_model_only": True}, "it was started with language_model_only"),
        ("idefics3", {"limit_mm_per_prompt": {"image": 0, "video": 0}}, "it was started with a limit_mm_per_prompt"),
    ],
)
def test_a_model_that_takes_no_images_says_why(checkpoint, vision_model, model, options, cause):
    with local_llm((vision_model if options else checkpoint)(model), **options) as llm:
        assert llm._runtime.input_processor.image_decoder is None
        with pytest.raises(RequestError, match=f"this model takes no images: {cause}"):
            llm.generate(with_images("<image>", PHOTO))


@pytest.mark.parametrize(
    ("family", "settings", "tokens"),
    [
        ("idefics3", {"do_image_splitting": False}, 9),
        ("idefics3", {"size": {"longest_edge": 40}}, 5 * 9),
        ("qwen3_vl", {"max_pixels": 12 * 36}, 4 * 2),
        ("qwen3_vl", {"size": {"longest_edge": 12 * 36}}, 4 * 2),
    ],
)
def test_the_processor_can_be_given_other_settings(vision_model, family, settings, tokens):
    prompt = with_images("<image>" if family == "idefics3" else QWEN_PLACEHOLDER, PHOTO)
    run = generate(vision_model(family), [(prompt, ONE_TOKEN)], mm_processor_kwargs=settings)
    assert sum(len(span.tile) for span in run.steps[0].joins[0].prompt.images) == tokens


@pytest.mark.parametrize(
    "flags",
    [
        ["--limit-mm-per-prompt", '{"image": 4}', "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}'],
        ["--limit-mm-per-prompt.image", "4", "--mm_processor_kwargs.size", '{"longest_edge": 1024}'],
    ],
)
def test_the_options_on_the_command_line(flags):
    config, _ = read_options("any", serve.make_context("serve", ["any", *flags]).params)
    assert (config.limit_mm_per_prompt.image, config.mm_processor_kwargs.size) == (4, {"longest_edge": 1024})


def test_what_cannot_work_is_refused_at_the_start(checkpoint, vision_model, tmp_path):
    with pytest.raises(ConfigError, match=r"mm_processor_kwargs\.max_pixels does not apply to idefics3; use size"):
        generate(vision_model("idefics3"), [], mm_processor_kwargs={"max_pixels": 100})
    with pytest.raises(ConfigError, match=r"mm_processor_kwargs is set, but .* takes no images"):
        generate(checkpoint(), [], mm_processor_kwargs={"max_pixels": 100})
    with pytest.raises(ConfigError, match=r"limit_mm_per_prompt\.video"):
        generate(checkpoint(), [], limit_mm_per_prompt={"video": 1})

    folder = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    for change, cause in [({"patch_size": 4}, "patch_size and merge_size are not"), ({"depth": 4}, "blocks.3")]:
        (folder / "config.json").write_text(json.dumps(config | {"vision_config": config["vision_config"] | change}))
        with pytest.raises(ConfigError, match=f"{cause}.*language_model_only"):
            generate(folder, [])
    assert generate(folder, [("Text", ONE_TOKEN)], language_model_only=True).outputs


async def test_a_queue_that_is_full_of_images_still_takes_text(vision_model, monkeypatch):
    monkeypatch.setattr(queued, "MAX_QUEUED_IMAGE_BYTES", 1)
    async with (runtime := local_runtime(vision_model("idefics3"))).open():
        image, text = (
            runtime.input_processor.admit(prompt, ONE_TOKEN, RequestOptions()).submits
            for prompt in (with_images("<image>", PHOTO), "Text")
        )
        runtime.submit(image)
        with pytest.raises(OverloadedError, match="as many images as it can"):
            runtime.submit(image)
        runtime.submit(text)
        with trio.fail_after(60):
            await runtime.submit_in_turn(image)


def test_images_count_once_and_until_their_last_choice_has_ended(processor, monkeypatch):
    two_choices = SamplingParams(max_tokens=1, n=2, temperature=1.0)
    submits = processor.admit(with_images("<image>", PHOTO), two_choices, RequestOptions()).submits
    nbytes = sum(len(span.tile.pixels) for span in submits[0].prompt.images)
    images = queued.QueuedImages()
    for sequence, submit in enumerate(submits):
        images.add(sequence, submit)
    monkeypatch.setattr(queued, "MAX_QUEUED_IMAGE_BYTES", nbytes + 1)
    assert images.has_room_for(submits)
    monkeypatch.setattr(queued, "MAX_QUEUED_IMAGE_BYTES", nbytes)
    images.discard(0)
    assert not images.has_room_for(submits)
    images.discard(1)
    assert images.has_room_for(submits)


async def test_a_ticket_does_not_serve_another_image(vision_model):
    def admit(image, params):
        options = RequestOptions(disaggregated_params=params)
        return runtime.input_processor.admit(with_images("<image>", image), ONE_TOKEN, options)

    async with (runtime := lender(vision_model("idefics3"))).open():
        ticket = admit(PHOTO, DisaggregatedParams(request_type="context_only")).ticket
        ticket.request_type = "generation_only"
        assert admit(PHOTO, ticket).submits[0].source
        with pytest.raises(RequestError, match="was not made for this prompt"):
            admit(picture(64, 40, 1), ticket)


async def test_a_link_carries_a_long_message_in_pieces_but_not_from_a_stranger(monkeypatch):
    monkeypatch.setattr(link, "PIECE_BYTES", 100)
    send, receive = trio.open_memory_channel(100)
    both_ends = link.Link(send.send, receive.receive, m.ImageTile)
    await both_ends.send(tile := m.ImageTile(b"", 1, 1, link.IN_PIECES * 1000))
    assert receive.statistics().current_buffer_used == 12
    assert await both_ends.receive() == tile
    await both_ends.send(link.RouterHello(0, bytes(1000), False))
    with pytest.raises(LinkLostError, match="another protocol"):
        await both_ends.receive(link.RouterHello)


@pytest.mark.slow
def test_the_worker_survives_an_image_that_needs_too_much_memory(processor):
    vision = processor.model.vision
    file = as_file(PHOTO)
    expected = LocalDecoder(vision).decode(file)
    large = as_file(Image.new("1", (8000, 8000)))

    with ImageDecoder(vision, memory=2**27) as decoder:
        with ThreadPoolExecutor(6) as threads:
            assert isinstance(expected, Decoded) and list(threads.map(decoder.decode, [file] * 6)) == [expected] * 6
        assert decoder.decode(large).cause == "needs more than 128 MiB to decode; reduce it"
        assert decoder.decode(file) == expected
        first = decoder.process
    assert first.poll() is not None
    with pytest.raises(UnavailableError, match="shut down"):
        decoder.decode(file)


@pytest.mark.soak
def test_a_worker_that_has_died_is_replaced_and_an_image_has_a_deadline(processor):
    vision = processor.model.vision
    large = as_file(Image.new("1", (8000, 8000)))
    with ImageDecoder(vision, seconds=0.001) as decoder:
        (first := decoder.process).kill()
        assert decoder.decode(large).cause == "takes more than 0.001 s to decode"
        assert decoder.process is not first
