"""Which parts of a call or a result are secret, and what may be shown of the rest."""
