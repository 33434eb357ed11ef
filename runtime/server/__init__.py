"""An OpenAI-compatible server over one engine. It needs the `serve` extra."""
