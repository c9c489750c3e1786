"""Text to tokens and back, for OpenLLM's tokenizer and for any of `transformers`."""
