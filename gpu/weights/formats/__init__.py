"""One reader for each way in which safetensors files hold a matrix. Each yields the form of `quantised.py`."""
