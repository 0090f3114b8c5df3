"""Find the models in a file: plain, gzipped, or inside a bundle."""
