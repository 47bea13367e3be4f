"""Measures how well a model predicts a text, and the quality of the text that it generates."""
