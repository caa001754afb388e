"""Static scales for a C8 cache: measured on text, saved, loaded and checked."""
