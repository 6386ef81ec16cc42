"""The table reader: delimited text, JSON, Parquet and spreadsheets, from files and pipes."""
