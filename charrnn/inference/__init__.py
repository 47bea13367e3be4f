"""Runs a loaded model: the engine, and its CPU and torch backends."""
