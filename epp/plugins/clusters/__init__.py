"""Plugins for a picker whose endpoints are other clusters' gateways."""
