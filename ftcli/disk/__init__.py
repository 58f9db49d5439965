"""This package writes files safely, and knows afterwards which of them ftcli wrote."""
