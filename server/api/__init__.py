"""The APIs, apart from any transport. Each is a thin translation to one kind of request, and from one kind of part."""
