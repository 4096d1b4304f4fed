"""The coverage table: every library and host in which spend is recorded and a stop budget holds.

`table` lists the rows, and `check` runs one against a real tracker. docs/providers.md shows the same table.
"""
