"""Small imitations of each family's chat template. They write calls and thoughts as the family does."""

from types import SimpleNamespace

from actors_engine.protocol.config.server import ChatConfig
from actors_engine.server.api.service import ApiService
from actors_engine.server.engine.tokenizer import Tokenizer

from . import tiny

TOOLS = "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}"
NAME = "{{ c.function.name }}"
AS_JSON = "{{ c.function.arguments | tojson }}"
TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is boolean %}{{ v | tojson }}'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)


def _each_argument(text):
    return "{% for k, v in c.function.arguments.items() %}" + text + "{% endfor %}"


def _template(call, between="", around=("", ""), before=""):
    calls = "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    source = (
        before + TOOLS + "{% for m in messages %}({{ m.role }}){{ m.reasoning_content }}{{ m.content }}"
        "{% if m.tool_calls %}" + around[0] + calls + around[1] + "{% endif %}{% endfor %}(assistant)"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would drop one after a tag


TEMPLATES = {
    "qwen3_coder": _template(
        f"<tool_call>\n<function={NAME}>\n"
        + _each_argument(
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
        )
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "seed_oss": _template(
        f"<seed:tool_call>\n<function={NAME}>\n"
        + _each_argument("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        between="\n",
    ),
    "glm45": _template(
        f"\n<tool_call>{NAME}\n"
        + _each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + TEXT_OR_JSON + "</arg_value>\n")
        + "</tool_call>"
    ),
    "glm47": _template(
        f"<tool_call>{NAME}"
        + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + TEXT_OR_JSON + "</arg_value>")
        + "</tool_call>"
    ),
    "minimax_m2": _template(
        f'<invoke name="{NAME}">\n'
        + _each_argument('<parameter name="{{ k }}">' + TEXT_OR_JSON + "</parameter>\n")
        + "</invoke>\n",
        around=("<minimax:tool_call>\n", "</minimax:tool_call>"),
    ),
    "kimi_k2": _template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + AS_JSON + "<|tool_call_end|>",
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "gemma4": _template(
        f"<|tool_call>call:{NAME}" + "{{ value(c.function.arguments) }}<tool_call|>", before=GEMMA_VALUE
    ),
    "mistral_think": _template(f"[TOOL_CALLS]{NAME}[ARGS]{AS_JSON}", before="{# [THINK] [/THINK] #}"),
    # These two leave it to the server to write calls.
    "lfm2": _template("", before="{# List of tools: [ #}"),
    "pythonic": _template("", before="{# [func_name1(name=value)] #}"),
    "harmony": (
        "(effort {{ reasoning_effort }})" + TOOLS + "{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>{AS_JSON}<|call|>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
}


def service_with(template, special_tokens=(), added_tokens=(), **options):
    """A service that can render prompts, and has no engine."""
    wrapped = tiny.byte_tokenizer()
    wrapped.add_tokens(list(special_tokens), special_tokens=True)
    wrapped.add_tokens(list(added_tokens))
    runtime = SimpleNamespace(tokenizer=Tokenizer(wrapped, template), chat_options=lambda given: given)
    return ApiService(runtime, ChatConfig(**options))
