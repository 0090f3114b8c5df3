"""A seeded fuzzer for padconv's readers and converters. `docs/files.md` says how to run it."""
