"""What Alembic runs: the migrations, within the transaction that it is given."""

import logging

from alembic import context

from tokenspool.tasks.archive.schema import VERSION_TABLE

logging.getLogger("alembic").setLevel(logging.WARNING)
connection = context.config.attributes["connection"]
context.configure(connection, transactional_ddl=True, version_table=VERSION_TABLE)
context.run_migrations()
