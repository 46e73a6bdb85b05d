"""The `actors-engine` command. Heavy imports wait until a command needs them, so that help and errors are quick."""

import contextlib
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from ...protocol.config.server import ServerConfig
from ...protocol.errors import EngineError
from ..log import log
from .bench.command import bench
from .check import check
from .log_queue import ServerLog
from .options import Command, engine_flags, flags_of, read_options
from .run import run

if TYPE_CHECKING:
    from ..engine.runtime import Runtime

SETTINGS = {"token_normalize_func": lambda name: name.replace("-", "_"), "help_option_names": ["-h", "--help"]}


@click.group(context_settings=SETTINGS | {"max_content_width": 120})
@click.version_option(package_name="actors-engine")
def commands() -> None:
    """An LLM inference engine that gives the same tokens, bit for bit, whatever else is going on.

    \b
    Example:
      actors-engine run HuggingFaceTB/SmolLM2-135M-Instruct "Name three rivers."

    `actors-engine COMMAND --help` describes a command and its options.
    """


@commands.command(cls=Command)
@click.argument("model", required=False, metavar="MODEL")
@click.option("--model", "model_flag", hidden=True)  # as vLLM's servers take it
@flags_of(ServerConfig)
@engine_flags
def serve(model: str | None, model_flag: str | None, **flags: Any) -> int:
    """Serve a model over HTTP.

    \b
    Example:
      actors-engine serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000

    MODEL is a name on the Hugging Face hub, a folder, or a GGUF file (on the hub, owner/name:Q4_K_M). The server has
    OpenAI's and Anthropic's APIs, and a chat page that you can open in a browser.
    """
    if model is not None and model_flag not in (None, model):
        raise click.UsageError(f"--model is {model_flag}, but the command names {model}")
    server_log = ServerLog()
    config, options = read_options(model_flag if model is None else model, flags)

    from ..cluster.replicas import ReplicasRuntime
    from ..engine.engine_runtime import EngineRuntime
    from ..http.access import KEY_VARIABLE, find_key

    if os.environ.get("VLLM_API_KEY") and not find_key(options):
        log.warning("VLLM_API_KEY is not read, so this server asks for no key; set %s", KEY_VARIABLE)

    runtime = ReplicasRuntime(config, options) if config.data_parallel_size > 1 else EngineRuntime(config)
    return _serve(runtime, options, server_log)


@commands.command()
@click.option(
    "-c", "--config_file", "--config", "file", required=True, metavar="FILE", help="A YAML file that lists the servers."
)
@click.option(
    "-t",
    "--server_start_timeout",
    metavar="X",
    help="The number of seconds to wait for the servers at start-up. Default: 180.",
)
@click.option(
    "-r",
    "--request_timeout",
    metavar="X",
    help="The number of seconds that a request waits for a context server's first token, or for a generation server "
    "to be up. Default: 180.",
)
@click.option(
    "-l", "--log_level", metavar="LEVEL", help="How much to log: debug, info, warning or error. Default: info."
)
def disaggregated(file: str, **flags: str | None) -> int:
    """Run a router in front of several servers.

    \b
    Example:
      actors-engine disaggregated -c router.yaml

    The router serves the same APIs as `serve`. It sends each request's prefill to a context server and its decode to a
    generation server. If the file lists only generation servers, it balances requests over them as replicas.
    """
    from .router_file import read_router_file

    server_log = ServerLog()
    config, options, secret = read_router_file(file, {name: text for name, text in flags.items() if text is not None})

    from ..cluster.router_runtime import RouterRuntime

    return _serve(RouterRuntime(config, secret), options, server_log)


def _serve(runtime: "Runtime", options: ServerConfig, server_log: ServerLog) -> int:
    import trio

    from ..http import serving

    server_log.start(options.log_level, options.log_format)
    try:
        trio.run(serving.serve, runtime, options)
    except EngineError as error:
        if options.log_format == "text":
            raise
        log.error("%s", error)
        return 1
    finally:
        server_log.flush()  # so that an error message comes after the queued lines
    return 0


commands.add_command(run)
commands.add_command(bench)
commands.add_command(check)


def main() -> None:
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
