"""Models as exporters write them: a folder with settings, and perhaps several files."""
