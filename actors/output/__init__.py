"""The output actor, which turns tokens into text."""
