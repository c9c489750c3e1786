"""What the program says to people: errors, notices and figures."""
