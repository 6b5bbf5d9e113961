"""What keeps the pickles, files and imports of earlier releases working."""
