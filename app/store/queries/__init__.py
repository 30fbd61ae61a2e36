"""All the SQL. Each function takes a `Transaction`, and runs in one of the database's threads."""
