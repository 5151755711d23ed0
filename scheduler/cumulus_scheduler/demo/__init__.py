"""`cumulus demo`: three real jobs that show the whole loop."""
