"""The model without torch: its config, its state, and the parts that NumPy computes."""
