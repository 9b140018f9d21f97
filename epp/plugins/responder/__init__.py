"""Internal. Answers the calls that concern the whole pool: lists, readiness, loads and unloads."""
