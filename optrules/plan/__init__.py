"""A step as data: `lifting` reads a graph into a `Dataflow`, and `stages` cuts that into loops."""
