"""Label tables.

`rows.py` streams a file within `limits.py`, through `text.py`, `workbook.py` or `parquet.py`.
`names.py` finds the image that a cell names, `table.py` finds the header,
`columns.py` works out what each column is, and `join.py` gives each image what its rows say.
Without `data.labels`, `nearby.py` finds the tables. `beside.py` sets them against class folders.
"""
