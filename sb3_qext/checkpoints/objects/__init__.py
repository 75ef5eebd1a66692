"""Saves and restores objects that declare no state, as the changes that a run made to them.

`graph` lists the objects that some roots refer to, each under its attribute path. `tracker` compares that list with the
one from the start of ``learn``. `restorer` applies the differences to the objects that a resumed script has built, and
`allowlist` decides what it may create. Whatever the run left unchanged is a setting, which `descriptions` formats.
"""
