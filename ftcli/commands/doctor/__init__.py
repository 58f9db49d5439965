"""Implements `ftcli doctor`, which runs each part of ftcli on this machine with random models and no network."""
