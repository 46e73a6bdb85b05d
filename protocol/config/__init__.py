"""The options behind flags, YAML and Python."""
