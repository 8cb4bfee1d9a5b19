"""The policy file, and which policies and keys a request falls under."""
