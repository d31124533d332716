"""Encrypts the values of sensitive keys in what is stored. docs/encryption.md gives the format."""
