hostname: localhost
port: 9000
context_servers:
  urls: [localhost:8001]
generation_servers:
  num_instances: 1
  urls: [localhost:8002]
  router: {type: kv_cache_aware}
conditional_disagg_config:
  max_local_prefill_length: 64
