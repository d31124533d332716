"""Finding, showing and cancelling tasks in any state."""
