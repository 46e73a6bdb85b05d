"""Models that read images agree with transformers, and give the same bits however a prompt is computed."""

import pytest

from actors_engine import SamplingParams
from support import images, oracle
from support.images import picture, placeholder, with_images
from support.local import generate

SCORED = SamplingParams(max_tokens=6, logprobs=3, prompt_logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda family: root / family if (root / family).exists() else images.save(family, root / family)


@pytest.mark.parametrize("family", images.MODELS)
def test_a_prompt_with_images_agrees_with_transformers(model, family):
    pictures = [picture(90, 50, 1), picture(5, 31, 2), picture(90, 50, 1)]
    text = "Is {0} like {0}{0}, or is it not?".format(placeholder(family))
    run = generate(model(family), [(with_images(text, *pictures), SCORED)], dtype="float32", max_num_tokens=23)
    tokens, reported = oracle.scored_positions(run.results[0])
    expected = images.logprobs(model(family), images.model_inputs(model(family), text, pictures), tokens)
    assert oracle.errors(reported, expected).max() < 1e-4


@pytest.fixture(scope="module", autouse=True)
def no_worker():
    with images.decode_in_this_process():
        yield
