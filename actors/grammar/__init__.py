"""Guided decoding: the guide in the front process, and its two workers, a compiler and a matcher.

The back ends are foreign code that runs on users' input, so only the workers import them.
"""
