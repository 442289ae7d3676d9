"""The engine for GPUs: vLLM's own server, as a child process on a Unix socket."""
