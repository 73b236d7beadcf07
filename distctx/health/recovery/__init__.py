"""Getting a rank out of a job that has failed."""
