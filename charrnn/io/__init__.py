"""Reads sources as text, rows and records, and writes files atomically."""
