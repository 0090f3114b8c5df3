"""The first stage: the samples that both models run on."""
