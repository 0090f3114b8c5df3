"""What the tests share. Models are run here on the real runtimes, with none of padconv's verification."""
