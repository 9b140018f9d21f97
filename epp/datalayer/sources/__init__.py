"""Data sources and extractors: the plugins that feed the pool. Internal: nothing here is a public API."""
