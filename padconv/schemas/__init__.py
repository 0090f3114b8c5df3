"""What every layer shares. Imports nothing else from padconv."""
