"""Database access that the ORM does too slowly or cannot express, for SQLite and PostgreSQL."""
