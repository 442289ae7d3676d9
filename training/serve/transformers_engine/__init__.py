"""The engine for CPUs, and for what vLLM cannot load: transformers, in the gate's process."""
