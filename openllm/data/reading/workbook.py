"""A program that turns the spreadsheet on stdin into JSON Lines: an object for each sheet, then a list for each row.

It is a process of its own because calamine holds a sheet as a full grid, and aborts when that does not fit: one stray
cell far from the table is enough. It imports nothing of ours, so that it starts quickly.
"""

import contextlib
import io
import json
import resource
import sys

from python_calamine import CalamineWorkbook, SheetVisibleEnum


def as_typed(cell: object) -> str:
    is_whole = isinstance(cell, float) and cell.is_integer()  # a spreadsheet stores 7 as 7.0
    return f"{cell:.0f}" if is_whole else str(cell)


def main(memory: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is set already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    book = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    for sheet in book.sheets_metadata:
        is_hidden = sheet.visible != SheetVisibleEnum.Visible
        print(json.dumps({"name": sheet.name, "hidden": is_hidden}))
        cells = book.get_sheet_by_name(sheet.name)
        if cells.height and not is_hidden:
            for row in cells.iter_rows():
                print(json.dumps([as_typed(cell) for cell in row]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
