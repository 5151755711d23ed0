"""The correction that XGBoost learns from measured runs, and the bound that their errors give."""
