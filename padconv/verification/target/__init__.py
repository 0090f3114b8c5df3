"""`--target`: run a file on the engine that it will ship to, and compare that with its usual runtime."""
