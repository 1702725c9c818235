"""From raw logs to every reported number. Nothing here measures, prints or writes."""
