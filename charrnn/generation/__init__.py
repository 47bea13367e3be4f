"""Text generation. To follow a seed, read `generate.py` and then `decoder.py`."""
