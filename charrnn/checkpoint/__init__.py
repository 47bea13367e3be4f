"""The model file and the run directory."""
