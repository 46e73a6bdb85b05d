"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from msgspec import Struct

from ....protocol.errors import RequestError
from ...engine.validation import convert, take_fields
from ..bodies import Json, naming
from ..chat.renderer import ChatPrompt
from ..encoding import JsonArray, JsonString
from ..fields import RequestFields
from ..service import ApiService
from .chat_input import ChatBody


class TokenizeOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TextBody(Struct, forbid_unknown_fields=True):
    prompt: str | None = None


class TokensBody(Struct, forbid_unknown_fields=True):
    tokens: list[int]
    skip_special_tokens: bool = False


TOKENIZE_FIELDS = RequestFields("TokenizeRequest", (TextBody, ChatBody, TokenizeOptions))
DETOKENIZE_FIELDS = RequestFields("DetokenizeRequest", (TokensBody,), hints=["model"])


def tokenize(service: ApiService, data: bytes) -> Json:
    fields = service.read(data, TOKENIZE_FIELDS)
    fields.pop("model", None)
    tokenizer = service.runtime.tokenizer
    options = take_fields(fields, TokenizeOptions)
    salt = None
    if is_chat := "messages" in fields:
        chat = convert(fields, ChatBody)
        salt = chat.cache_salt
        with naming({"prompt": "messages"}):
            prompt = service.chat.prompt(chat.turn(), chat)
    elif (text := convert(fields, TextBody).prompt) is not None:
        prompt = ChatPrompt(text)
    else:
        raise RequestError("give a prompt, or messages", "prompt")
    add_special_tokens = not is_chat if options.add_special_tokens is None else options.add_special_tokens
    count = 0
    tokens = JsonArray()
    token_strs = JsonArray() if options.return_token_strs else None
    with naming({"prompt": "messages"} if is_chat else {}):
        for window in service.chat.tokenize(prompt, add_special_tokens, salt):
            count += len(window)
            tokens.extend(window)
            if token_strs:
                token_strs.extend(tokenizer.wrapped.convert_ids_to_tokens(window))
    limit = service.runtime.input_processor.max_seq_len
    return {"count": count, "max_model_len": limit, "tokens": tokens, "token_strs": token_strs}


def detokenize(service: ApiService, data: bytes) -> Json:
    body = convert(service.read(data, DETOKENIZE_FIELDS), TokensBody)
    tokens = service.runtime.input_processor.token_ids(body.tokens, "tokens")
    with naming({"prompt": "tokens"}):
        return {"prompt": JsonString(service.runtime.tokenizer.decode(tokens, body.skip_special_tokens))}


def tokenizer_info(service: ApiService) -> Json:
    tokenizer = service.runtime.tokenizer
    special = {name: getattr(tokenizer.wrapped, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return special | {
        "tokenizer_class": type(tokenizer.wrapped).__name__,
        "chat_template": tokenizer.chat_template,
        "model_max_length": service.runtime.input_processor.max_seq_len,
    }
