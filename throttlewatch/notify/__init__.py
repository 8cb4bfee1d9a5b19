"""Sends notifications of any kind to receivers, at least once, through an outbox in the state database."""
