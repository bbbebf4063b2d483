"""Searches: tensor state machines that turn encoder frames into tokens, offline or chunk by chunk."""
