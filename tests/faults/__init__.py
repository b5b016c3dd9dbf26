"""Bit flips, kills, full disks, power cuts and failing system calls. See docs/durability.md."""
