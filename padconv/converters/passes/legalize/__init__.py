"""Rewrites into the forms that an engine runs rightly. A profile in `targets/` lists those that its engine needs."""
