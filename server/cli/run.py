"""`actors-engine run`. Heavy imports wait until the flags have been checked, so that help and errors are quick."""

import os
import sys
from typing import Any

import click

from ...protocol.config.engine import EngineConfig
from ...protocol.config.server import ChatConfig
from ...protocol.config.vllm import RENAMED_FOR_CHAT
from ..files import decode_text
from .options import Command, engine_flags, flags_of, ignored_span_flag, read_options

SOME_FAILED = 3
FOR_THE_TERMINAL = ("allow_control_tokens", "allowed_media_domains")  # the other chat options need --input


@click.command(cls=Command)
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continues the prompt as plain text, without applying the chat template.")
@click.option("--system", metavar="TEXT", help="A system prompt, which comes before the conversation.")
@click.option(
    "--image",
    "image_names",
    multiple=True,
    metavar="PATH",
    help="An image to ask about, as a file or a URL. It may be repeated.",
)
@click.option(
    "--temperature", type=float, metavar="X", help="The sampling temperature. Default: 0, which is greedy decoding."
)
@click.option("--max_tokens", type=int, metavar="N", help="The maximum number of tokens to generate. Default: 1024.")
@click.option(
    "--seed",
    type=int,
    metavar="N",
    help="The random seed, which makes sampling repeatable. Default: a new one each time.",
)
@click.option(
    "--input",
    "source",
    metavar="FILE",
    help="A file of requests in OpenAI's batch format, one on each line. It needs --output.",
)
@click.option(
    "--output",
    "target",
    metavar="FILE",
    help="The file to write the results of --input to. If it already holds some, the run resumes from there.",
)
@ignored_span_flag
@flags_of(ChatConfig)
@engine_flags
def run(
    model: str,
    prompt: str | None,
    raw: bool,
    system: str | None,
    image_names: tuple[str, ...],
    source: str | None,
    target: str | None,
    **flags: Any,
) -> int:
    """Answer a prompt or a file of requests, or hold a chat.

    \b
    Example:
      actors-engine run HuggingFaceTB/SmolLM2-135M-Instruct "Name three rivers."

    MODEL is a name on the Hugging Face hub, a folder, or a GGUF file (on the hub, owner/name:Q4_K_M). Without PROMPT,
    the prompt is read from a pipe if there is one, and otherwise an interactive chat starts.
    """
    sampling = {name: flags[name] for name in ("temperature", "max_tokens", "seed") if flags[name] is not None}
    config, options = read_options(model, flags | {"seed": None})  # here, that flag is the request's
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    if source is None and target is None:
        given = [name for name in (*ChatConfig.__struct_fields__, *RENAMED_FOR_CHAT) if flags.get(name) is not None]
        if batch_only := [name for name in given if name not in FOR_THE_TERMINAL]:
            raise click.UsageError(f"--{batch_only[0]} applies only with --input")
        _answer_or_chat(config, options, prompt, raw, system, image_names, {"max_tokens": 1024} | sampling)
        return 0
    if source is None or target is None:
        raise click.UsageError("--input and --output must be given together")
    if prompt is not None or raw or system is not None or image_names or sampling:
        raise click.UsageError(
            "--input cannot be combined with a prompt, --raw, --system, --image or sampling flags; "
            "set them in its lines"
        )

    import trio

    from ..engine.engine_runtime import EngineRuntime
    from .batch import run_batch

    return SOME_FAILED if trio.run(run_batch, EngineRuntime(config), options, source, target) else 0


def _answer_or_chat(
    config: EngineConfig,
    options: ChatConfig,
    prompt: str | None,
    raw: bool,
    system: str | None,
    image_names: tuple[str, ...],
    sampling: dict[str, Any],
) -> None:
    if prompt == "-" or (prompt is None and not os.isatty(0)):
        prompt = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "the piped prompt")
        prompt = prompt if raw else prompt.strip()
    if prompt == "":
        raise click.UsageError("the prompt is empty; give it as an argument, or pipe it in")

    from ..engine.engine_runtime import EngineRuntime
    from ..engine.params import SamplingParams
    from ..engine.validation import convert
    from ..python.background import EngineThread
    from .attachments import read_image
    from .terminal import Conversation

    params = convert(sampling, SamplingParams)
    images = [read_image(name, options) for name in image_names]
    engine = EngineThread(EngineRuntime(config))
    try:
        conversation = Conversation(engine, options, params, raw, system)
        conversation.attach(images)
        if prompt is None:
            conversation.chat()
        else:
            conversation.answer(prompt)
    finally:
        engine.stop()
