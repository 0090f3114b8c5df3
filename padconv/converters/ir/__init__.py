"""The intermediate representation: its operators, and the builder that infers and folds them."""
