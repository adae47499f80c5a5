"""A process's end of the network: the messenger that sends and receives, and values as the bodies of messages."""
