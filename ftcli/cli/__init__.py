"""Defines the command line, with a small module for each command. It only parses arguments and prints."""
