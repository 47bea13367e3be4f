"""The torch.nn modules."""
