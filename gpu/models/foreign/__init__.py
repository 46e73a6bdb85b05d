"""The adapter for models that have no file here. They run through transformers' code."""
