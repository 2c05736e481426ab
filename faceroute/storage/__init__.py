"""The database: its schema and migrations, the repository that holds all SQL, the ledger, and encryption."""
