"""Steps the user's own arrays, outside any PyTensor function, on any back end."""
