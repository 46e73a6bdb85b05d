"""Resolving `$ref` within one schema, with the `referencing` library. Nothing is ever fetched.

The library's crawler is not used. It raises on a malformed schema, and knows only each draft's strict spelling of an
identifier, while tools bring schemas of both kinds. So the translator registers the parts as it comes to them.
"""

import contextlib
from typing import Any
from urllib.parse import urljoin

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from .backend import GrammarError
from .keywords import Schema


class References:
    def __init__(self, root: Schema) -> None:
        self._registry: Registry[Any] = Registry()
        self.register("", root)

    def register(self, uri: str, part: Schema) -> None:
        """The URI may end in an anchor. Of two parts that claim the same one, the first keeps it."""
        if uri not in self._registry:
            # Crawled at once, or else every failed look-up would crawl all the parts again.
            self._registry = self._registry.with_resource(uri, Resource.opaque(part)).crawl()

    def resolve(self, reference: Any, base: str) -> tuple[str, Any]:
        """Returns the target's URI, and the target."""
        # Generators give inner schemas an $id, and still write pointers from the root.
        uris = [join_uri(base, reference), join_uri("", reference)] if isinstance(reference, str) else []
        for uri in uris:
            if (target := self._look_up(uri)) is not None:
                return uri, target
        if any(uri.partition("#")[0] in self._registry for uri in uris):
            raise GrammarError(f"$ref {reference!r} points to nothing in the schema")
        raise GrammarError(f"$ref {reference!r} is not a pointer into the schema itself, and nothing is ever fetched")

    def _look_up(self, uri: str) -> Any:
        document, _, fragment = uri.partition("#")
        # A pointer that leads through a string or a number raises a built-in error.
        with contextlib.suppress(Unresolvable, LookupError, TypeError, ValueError):
            if fragment.startswith("/"):
                return self._registry.resolver(document).lookup(f"#{fragment}").contents
            return self._registry.contents(uri)
        return None


def join_uri(base: str, reference: str) -> str:
    try:
        uri = base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin drops a URN
    except ValueError:
        uri = reference
    return uri.removesuffix("#")
