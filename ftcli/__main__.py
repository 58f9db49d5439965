"""Runs the command line, for `python -m ftcli`."""

from ftcli.cli.app import main

main()
