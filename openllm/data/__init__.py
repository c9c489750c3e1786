"""files -> rows -> passages -> windows of tokens -> packed sequences -> steps. Nothing here imports torch."""
