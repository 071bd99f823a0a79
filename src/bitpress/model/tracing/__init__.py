"""Learns how a block's parts are connected by running it, so that no architecture needs code of its own."""
