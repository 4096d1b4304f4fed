"""Records each submission of a form, so that a repeat gets the first one's result. `server.form_middleware` uses it."""
