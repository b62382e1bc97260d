"""What a rewrite is asked to do: flags, and the config file, which never loads code."""
