"""The objects that users call, and the updates that they return."""
