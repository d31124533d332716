"""Listing, redriving and discarding dead letters."""
