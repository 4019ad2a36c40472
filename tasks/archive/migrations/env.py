"""What Alembic runs: the migrations, within the transaction that it is given."""

from alembic import context

from tokenspool.tasks.archive.schema import VERSION_TABLE

connection = context.config.attributes["connection"]
context.configure(connection, transactional_ddl=True, version_table=VERSION_TABLE)
context.run_migrations()
