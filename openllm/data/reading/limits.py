"""The limits on input. Each lies well above real use, and docs/data.md states them."""

UPLOAD_BYTES = 2 * 10**9  # one file given to the page
UNPACKED_BYTES = 10 * 10**9  # one archive or compressed file
FILES = 100_000  # one folder or archive
ROW_CHARACTERS = 20 * 10**6  # one row of a table; a text file has no such limit
