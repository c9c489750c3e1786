"""The page and its API. Every action goes through `desk.Desk`, which checks who is asking."""
