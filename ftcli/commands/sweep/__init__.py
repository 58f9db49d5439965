"""`ftcli sweep`: several runs of one recipe with other settings, ranked on the same rows."""
