"""ftcli against its peers, on the same model and rows. See docs/results/performance.md."""
