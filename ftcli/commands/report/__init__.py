"""`ftcli report` shows runs on a single HTML page."""
