"""`ftcli sweep` trains a recipe several times with other settings, and ranks the runs on the same rows."""
