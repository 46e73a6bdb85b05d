import pytest

from actors_engine import ConfigError
from actors_engine.server.cli.router_file import read_router_file
from actors_engine.server.cluster.router_runtime import RouterRuntime

FILE = """\
hostname: localhost
port: 8000
backend: pytorch
max_retries: 3
context_servers:
  num_instances: 2
  tensor_parallel_size: 1
  cache_transceiver_config:
    backend: DEFAULT
  router:
    type: load_balancing
  urls:
    - "localhost:8001"
    - "localhost:8002"

generation_servers:
  urls: [localhost:8003]
conditional_disagg_config:
  max_local_prefill_length: 100
"""
ONE = "generation_servers: {urls: [localhost:1]}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **flags):
        (tmp_path / "router.yaml").write_bytes(text.encode(encoding))
        return read_router_file(str(tmp_path / "router.yaml"), flags)

    return read


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_file_of_tensorrt_llm_is_read(read, caplog, newline, encoding):
    config, options, _ = read(FILE.replace("\n", newline), encoding, request_timeout="7")
    assert (options.host, options.port, config.max_retries, config.request_timeout) == ("localhost", 8000, 3, 7)
    assert config.context_urls == ("http://localhost:8001", "http://localhost:8002")
    assert (config.context_policy, config.generation_policy) == ("load_balancing", "kv_cache_aware")
    assert config.max_local_prefill_length == 100
    assert "ignores backend, cache_transceiver_config, tensor_parallel_size" in caplog.text


def test_dotted_names_and_numbers_in_quotes_are_read(read):
    dotted = 'conditional_disagg_config.max_local_prefill_length: 5\ngeneration_servers.num_instances: "1"\n'
    config = read(dotted + "generation_servers.router.type: kv_cache_aware\n" + ONE)[0]
    assert (config.generation_urls, config.max_local_prefill_length) == (("http://localhost:1",), 5)


def test_replicas_alone_get_the_cache_aware_router(read):
    assert read(ONE)[0].generation_policy == "kv_cache_aware"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "lists no generation_servers"),
        (ONE + "max_retrys: 1", "did you mean max_retries"),
        (ONE + "request_timeout: soon", "request_timeout: must be a number"),
        (ONE + "context_servers: [localhost:2]", "context_servers: Expected `object`"),
        (ONE + "context_servers: {urls: [localhost:1]}", "lists a server twice"),
        (ONE + "context_servers: {urls: [localhost]}", "write host:port"),
        (ONE + "context_servers: {urls: [\u201clocalhost\u201d:2]}", "write host:port"),
        (ONE + "context_servers: {urls: [localhost:2], num_instances: 2}", "num_instances 2, but 1 urls"),
        (ONE + "context_servers: {urls: [localhost:2], router: {type: random}}", "must be one of round_robin"),
        (ONE + "backend: pytorch\ncontext_servers: {backend: trt}", "one value at the top"),
        (FILE.replace("  urls: [", "  router: {type: round_robin}\n  urls: ["), "needs the router kv_cache_aware"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(text)


def test_servers_beyond_loopback_need_a_secret(read, monkeypatch):
    monkeypatch.delenv("ACTORS_ENGINE_CLUSTER_SECRET")
    config, _, secret = read("generation_servers: {urls: [gpu1.example:8000]}")
    with pytest.raises(ConfigError, match=r"gpu1\.example is beyond loopback"):
        RouterRuntime(config, secret)
