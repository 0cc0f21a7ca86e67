"""The private APIs of other libraries, and what differs between their versions: one module for each library."""
