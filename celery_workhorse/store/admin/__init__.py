"""The statements behind the operators' commands and dashboard."""
