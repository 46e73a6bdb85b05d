"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from typing import Annotated

from msgspec import Meta, Struct

from ..requests import convert
from .bodies import Json, naming, read_fields
from .chat import ChatBody
from .service import Service

MAX_TOKENS = 2**21


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TextBody(Struct, forbid_unknown_fields=True):
    prompt: str


class TokensBody(Struct, forbid_unknown_fields=True):
    tokens: Annotated[list[int], Meta(max_length=MAX_TOKENS)]
    skip_special_tokens: bool = False


def tokenize(service: Service, data: bytes) -> Json:
    fields, tokenizer = read_fields(data), service.runtime.tokenizer
    options = convert({name: fields.pop(name) for name in Options.__struct_fields__ if name in fields}, Options)
    if is_chat := "messages" in fields:
        chat = convert(fields, ChatBody)
        text = service.render(chat.turn(), chat)
    else:
        text = convert(fields, TextBody).prompt
    with naming({"prompt": "messages"} if is_chat else {}):
        tokens = tokenizer.encode(
            text, not is_chat if options.add_special_tokens is None else options.add_special_tokens
        )
    spelled = tokenizer.wrapped.convert_ids_to_tokens(tokens) if options.return_token_strs else None
    limit = service.runtime.gate.max_seq_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spelled}


def detokenize(service: Service, data: bytes) -> Json:
    body = convert(read_fields(data), TokensBody)
    tokens = service.runtime.gate.token_ids(body.tokens, "tokens")
    return {"prompt": service.runtime.tokenizer.decode(tokens, body.skip_special_tokens)}


def tokenizer_info(service: Service) -> Json:
    tokenizer = service.runtime.tokenizer
    special = {name: getattr(tokenizer.wrapped, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return special | {
        "tokenizer_class": type(tokenizer.wrapped).__name__,
        "chat_template": tokenizer.chat_template,
        "model_max_length": service.runtime.gate.max_seq_len,
    }
