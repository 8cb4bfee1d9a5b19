"""Pages, their panels and the JSON API, one module to a subject."""
