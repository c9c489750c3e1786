"""Bases of every kind behind one interface, `LanguageModel`, and the fast native GPT."""
