"""What every part may use and no user should: private names of other libraries, and small tools."""
