"""What Monarch's programs import: the name `monarch`, and its other import paths. Our own code uses none of it."""
