"""What the picker knows: the pool and its objectives. Internal: nothing here is a public API."""
