"""A report, for people and for CI systems: as lines of text, JUnit XML and HTML."""
