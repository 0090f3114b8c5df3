"""The third stage: how far matched tensors are apart."""
