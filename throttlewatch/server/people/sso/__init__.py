"""Single sign-on, by OpenID Connect's authorization code flow."""
