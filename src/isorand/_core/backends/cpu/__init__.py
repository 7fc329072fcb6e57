"""The CPU backend: code generation, loading and the thread pool."""
