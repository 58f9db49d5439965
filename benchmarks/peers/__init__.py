"""ftcli against its peers, on the same model and rows. See docs/performance.md."""
