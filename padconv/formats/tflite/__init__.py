"""Read and write TFLite files."""
