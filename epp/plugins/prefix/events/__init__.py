"""An index fed by the KV-cache events that vLLM and SGLang publish. Internal: nothing here is a public API.

`wire` decodes a message, `stream` keeps one publisher's messages in order, and `feed` owns the sockets. What a stream
has stored is in `blocks`, under keys made by `token_keys` or `tags`. `producer` is the plugin.

Events hold prompt tokens and cache salts. Never log one, nor the text of an error about one.
"""
