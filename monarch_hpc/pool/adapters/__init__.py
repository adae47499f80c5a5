"""Other tools' plugins, through which they run their work on a pool. Each loads only when its tool does."""
