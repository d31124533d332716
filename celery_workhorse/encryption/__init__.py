"""Encrypts the values of sensitive keys in what is stored. docs/encryption.md gives the format.

A value is decrypted in the process that runs its task, and otherwise only in these cases. The worker of a
chord's last member decrypts the members' results, to build the body's message. The worker that sends an
embedded ``chunks`` decrypts its items. A worker's main process decrypts the calls of a task class with a
strategy of its own, a call that has failed (to cut its secrets out of the event), and a call whose producer
did not work out the keys of its limits. ``contracts check``, ``contracts rollback`` and ``keys rotate``
decrypt what they work on.

Size limits apply to the plain payload, but the 64 MiB of a message apply to what is stored.
"""
