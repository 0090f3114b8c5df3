"""Run one model on one engine. Nothing here knows of pairs or verdicts."""
