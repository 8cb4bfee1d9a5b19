"""Rules, their evaluation, and the delivery of what they raise."""
