"""Reads the YAML that people write, and says what is wrong with it by file, line and field."""
