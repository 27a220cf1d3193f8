"""Images and labelled collections, from the files that users have."""
