"""Plain training scripts, written from the published settings of measured runs. They know nothing of Cumulus."""
