"""What holds work back until somebody acts: pauses, and the held keys of ``Ordered``."""
