"""The `actors-engine` command. Heavy imports wait until a command needs them, so that help and errors are quick."""

import contextlib
import logging
import os
import signal
import sys
from typing import Any

import click
from msgspec import structs

from ..protocol.config import ServerConfig
from ..protocol.errors import EngineError
from .files import decode_text
from .options import Command, engine_flags, flags_of, read_options

SETTINGS = {"token_normalize_func": lambda name: name.replace("-", "_"), "help_option_names": ["-h", "--help"]}


@click.group(context_settings=SETTINGS | {"max_content_width": 120})
@click.version_option(package_name="actors-engine")
def commands() -> None:
    """An LLM inference engine that gives the same tokens, bit for bit, whatever else is going on."""


@commands.command(cls=Command)
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--temperature", type=float, default=0.0, metavar="X", help="0, the default, is greedy.")
@click.option("--max_tokens", type=int, default=1024, metavar="N", help="The longest answer. Default: 1024.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@engine_flags
def run(
    model: str, prompt: str | None, raw: bool, temperature: float, max_tokens: int, seed: int | None, **flags: Any
) -> None:
    """Answer PROMPT, or what is piped in. On a terminal without either, hold a chat.

    MODEL is a name on the Hugging Face hub, or a folder.
    """
    config, _ = read_options(model, flags)
    if prompt == "-" or (prompt is None and not os.isatty(0)):
        prompt = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "the piped prompt")
        prompt = prompt if raw else prompt.strip()
    if prompt == "":
        raise click.UsageError("the prompt is empty; give it as an argument, or pipe it in")

    from .llm import LLM
    from .params import SamplingParams
    from .requests import convert
    from .terminal import Conversation

    params = convert({"temperature": temperature, "max_tokens": max_tokens, "seed": seed}, SamplingParams)
    with LLM(**structs.asdict(config)) as llm:
        conversation = Conversation(llm, params, raw)
        if prompt is None:
            conversation.chat()
        else:
            conversation.answer(prompt)


@commands.command(cls=Command)
@click.argument("model")
@flags_of(ServerConfig)
@engine_flags
def serve(model: str, **flags: Any) -> None:
    """Serve OpenAI's completions and chat APIs.

    MODEL is a name on the Hugging Face hub, or a folder.
    """
    config, options = read_options(model, flags)

    import trio

    from .http import serving

    trio.run(serving.serve, config, options)


def main() -> None:
    log = logging.getLogger("actors_engine")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    with contextlib.suppress(AttributeError):  # a terminal that cannot show a character gets a question mark
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        sys.exit(commands(standalone_mode=False, prog_name="actors-engine"))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        print(f"error: {error.format_message()} (see --help)", file=sys.stderr)
        sys.exit(2)
    except EngineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:  # a full disk under stdout, say
        print(f"error: {error}", file=sys.stderr)
        os._exit(1)
    except (click.Abort, KeyboardInterrupt):
        sys.stdout.flush()
        os._exit(128 + signal.SIGINT)  # the engine has stopped; a download's threads would keep us waiting
