"""The bodies and events of each API, and what is changed in them on the way. No I/O."""
