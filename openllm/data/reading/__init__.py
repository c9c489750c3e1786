"""From files and Hub datasets to passages."""
