"""The only code that touches flatbuffers and protobuf: read, validate, write."""
