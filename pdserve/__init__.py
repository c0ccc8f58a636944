"""An LLM serving cluster that runs prefill and decode on separate workers."""

__version__ = "0.1.0"
