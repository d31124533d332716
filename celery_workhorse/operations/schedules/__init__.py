"""The entries of beat, in the code and stored: listing them, acting on them, and importing them."""
