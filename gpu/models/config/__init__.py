"""Reading a checkpoint's configs, with the help of transformers. The runner gets the result as a `ModelInfo`."""
