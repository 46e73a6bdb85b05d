"""The cache manager: which pages of the KV pool hold what, and for whom. It never touches a tensor."""

from .manager import CacheManager

__all__ = ["CacheManager"]
