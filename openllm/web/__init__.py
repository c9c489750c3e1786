"""The page and its API. Every action goes through `actions.Actions`, which checks who is asking."""
