"""The schema of the archive, as Alembic's migrations."""
