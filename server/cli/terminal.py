"""`actors-engine run`: one answer, or a chat. Text goes to stdout, and all else to stderr."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from ...protocol.config.server import ChatConfig
from ...protocol.errors import RequestError
from ..api.chat.renderer import ChatPrompt
from ..engine.params import RequestOptions, SamplingParams
from ..engine.turn_end import find_turn_end
from ..python.background import EngineThread
from ..python.chat import ChatPrompts
from .attachments import as_part, read_image

HELP = """\
/clear        Forgets the conversation.
/image PATH   Attaches an image to the next message. PATH may be a URL.
/system TEXT  Sets the system prompt. Without TEXT, removes it.
/help         Shows this list.
/exit         Leaves, as Ctrl-D does.
Ctrl-C stops an answer. To begin a message with a command's name, put a space before it."""


class Conversation:
    def __init__(
        self, engine: EngineThread, options: ChatConfig, params: SamplingParams, raw: bool, system: str | None
    ) -> None:
        runtime = engine.runtime
        runtime.input_processor.check_generates()
        self._engine = engine
        self._input_processor = runtime.input_processor
        self._options = options
        self._chat_prompts = ChatPrompts(runtime, options)
        self._raw = raw
        self._system = system
        self._params = structs.replace(params, add_special_tokens=raw)  # a chat template writes its own
        self._turn_end = None if raw else find_turn_end(runtime.tokenizer)
        self._history: list[dict[str, Any]] = []
        self._attached: list[bytes] = []  # for the next message
        if not raw and not runtime.tokenizer.has_chat_template:
            raise RequestError(
                "this model has no chat template; add --raw for plain completion, or give --chat_template"
            )

    def attach(self, images: Sequence[bytes]) -> None:
        """They are decoded now, so that one that cannot be used never gets into the chat."""
        self._input_processor.images.check(images)
        self._attached += images

    def answer(self, text: str) -> None:
        images = self._attached
        self._attached = []
        content = [*map(as_part, images), {"type": "text", "text": text}]
        messages = [*self._history, {"role": "user", "content": content}]
        began = time.perf_counter()
        opening = [{"role": "system", "content": self._system}] if self._system else []
        if self._raw:
            prompt = ChatPrompt(text, images).as_input()
        else:
            prompt = self._chat_prompts.prompt([*opening, *messages], {})
        self._engine.runtime.check_open()
        request = self._input_processor.admit(prompt, self._params, RequestOptions(), self._turn_end)
        result = self._engine.submit(request, streaming=True)
        output = result.outputs[0]
        first_at = None  # when the first tokens came
        first_count = 0
        try:
            for _ in result:
                if first_at is None:
                    first_at = time.perf_counter()
                    first_count = output.length
                print(output.text_diff, end="", flush=True)
        finally:
            result.abort()
            self._history = [*messages, {"role": "assistant", "content": output.text}]
            print(flush=True)
        assert first_at is not None
        cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
        figures = [
            f"{len(result.prompt_token_ids)} prompt tokens{cached} in {first_at - began:.2f} s",
            f"{output.length} generated",
        ]
        if output.length > first_count:
            figures[-1] += f" at {(output.length - first_count) / (time.perf_counter() - first_at):.1f} tokens/s"
        if output.finish_reason == "length":
            figures.append(
                "cut off by --max_tokens" if output.length == self._params.max_tokens else "the context is full"
            )
        print(f"[{'; '.join(figures)}]", file=sys.stderr)

    def chat(self) -> None:
        with contextlib.suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # lines that are pasted together are one turn
        print("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands.", file=sys.stderr)
        while True:
            try:
                self._take_line(input(">>> "))
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print()
            except RequestError as error:
                print(f"error: {error} (/clear starts a new chat)", file=sys.stderr)

    def _take_line(self, line: str) -> None:
        match line.rstrip().partition(" "):
            case "/clear", _, "":
                self._history = []
                self._attached = []
            case "/image", _, name:
                self._attach_by_name(name.strip())
            case "/system", _, _ if self._raw:
                print("error: a system prompt needs the chat template, which --raw leaves out", file=sys.stderr)
            case "/system", _, text:
                self._system = text.strip()
            case "/help" | "/?", _, "":
                print(HELP, file=sys.stderr)
            case "/exit" | "/quit" | "/bye", _, "":
                raise EOFError
            case _ if line.strip():
                self.answer(line)

    def _attach_by_name(self, name: str) -> None:
        try:
            self.attach([read_image(name, self._options)])
        except RequestError as error:
            print(f"error: {error}", file=sys.stderr)
        else:
            print(f"[images for your next message: {len(self._attached)}]", file=sys.stderr)
