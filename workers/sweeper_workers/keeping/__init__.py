"""The template and the keepers: they start trials, watch them and end them."""
