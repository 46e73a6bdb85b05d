"""The output actor, which turns tokens into text, thoughts and tool calls."""
