"""Judge two model files by running them. It borrows no operator logic from the converters."""
