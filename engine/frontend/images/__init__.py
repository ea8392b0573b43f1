"""Takes the images of a chat from their URLs to tokens in its prompt, and to tiles for the vision tower."""
