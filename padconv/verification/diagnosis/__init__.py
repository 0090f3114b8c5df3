"""The fourth stage: where and why two models differ."""
