"""llm-d's latency plugins, on the picker's own forecasts and with no sidecars."""
