"""The process: its errors, signals, terminal and log, with secrets masked."""
