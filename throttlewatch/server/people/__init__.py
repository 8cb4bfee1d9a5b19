"""Who may do what: tokens, single sign-on, sessions, and the record of what people did."""
