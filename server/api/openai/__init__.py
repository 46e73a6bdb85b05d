"""OpenAI's APIs, and vLLM's additions to them."""
