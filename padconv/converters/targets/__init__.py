"""One profile for each engine. Handlers read a profile's facts, and never ask which engine it is."""
