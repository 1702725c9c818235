"""A summary in every form that people read: terminal, page, tables, archive and MLPerf's format."""
