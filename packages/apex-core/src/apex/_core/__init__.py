"""The runtime that every family shares. `docs/architecture.md` is the map."""
