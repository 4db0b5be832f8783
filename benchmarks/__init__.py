"""varlen beside its peers and the hardware's limit. Run with `make bench`."""
