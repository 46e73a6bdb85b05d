max_batch_size: 64
quantization: int8
port: 9000
kv_cache_config:
  max_tokens: 40960
speculative_config:
  decoding_type: NGram
  max_draft_len: 4
