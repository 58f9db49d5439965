"""ftcli against TRL on the same rows, tokens and starting weights. See docs/performance.md."""
