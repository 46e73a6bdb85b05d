"""A TensorRT-LLM user's own command line and load, which crashed there at the first padded batch."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from .processes import Server, eventually
from .trained import words

FLAGS = (
    "--max_batch_size 128 --max_num_tokens 163840 --max_seq_len 163840 --kv_cache_free_gpu_memory_fraction 0.6 "
    "--trust_remote_code true --backend pytorch --pp_size 1"
)
CLIENTS = 95  # for each scheduler


@contextmanager
def after_a_thousand_chats(model, sample, flags, trace, length, timeout=120, schedulers=1):
    """Yields the server. `length` gives each chat's; the first wave's should be long, so that it stays together."""

    def chat(index):
        messages = [{"role": "user", "content": "<think>" + words(1 + index % 5, index)}]
        body = {"messages": messages, "max_tokens": length(index), "ignore_eos": True, "seed": index}
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=timeout)) as connection:  # httpx's is slow
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
        return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    at_once = CLIENTS * schedulers
    with Server(model, *f"{FLAGS} {flags}".split(), "--extra_llm_api_options", sample, "--trace", trace) as server:
        runner = server.runner
        runner.suspend()  # a tiny model is too quick for a queue to build
        with ThreadPoolExecutor(at_once) as clients:
            replies = clients.map(chat, range(1000))
            eventually(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == at_once)
            runner.resume()
            assert list(replies) == [("length", length(index)) for index in range(1000)]
        assert server.runner == runner and not server.metric("runner_restarts")
        yield server
        server.process.terminate()
        server.process.wait()
    steps = [
        event["args"] | {"rank": event["tid"]} for event in json.loads(trace.read_text()) if event.get("name") == "step"
    ]
    padded = [step for step in steps if 80 < len(step["positions"]) < 100 == step["bucket"] and step["accepted"]]
    assert len({step["rank"] for step in padded}) == schedulers
