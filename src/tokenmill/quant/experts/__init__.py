"""One projection of all the experts of a layer, in each number format."""
