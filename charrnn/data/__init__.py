"""Turns records into an encoded corpus: tokenizers, deduplication and the split."""
