"""The command line: arguments, progress, tables and exit codes."""
