"""Number formats, and readers for the configs that name them."""
