"""A shop that mails a receipt for each order."""
