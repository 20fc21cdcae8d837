"""Linear layers in Gluon, for weights and inputs of one type that Hopper multiplies."""
