"""Constructions that several operator families share."""
