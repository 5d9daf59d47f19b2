"""HTTP servers for the peers that are only libraries. They run in the peers' own environments."""
