"""The user's private folder of servers, and what can be read from it."""
